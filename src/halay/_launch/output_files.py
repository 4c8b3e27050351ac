"""The files of `--output-filename`. Each is opened for each write, so no limit on descriptors bounds the ranks."""

import contextlib
import fcntl
import os
import struct
import weakref
from pathlib import Path

from halay._errors import notice
from halay._launch.job import LaunchError
from halay._launch.lines import Log
from halay._launch.link import Kind

STREAM_NAMES = {Kind.STDOUT: "stdout", Kind.STDERR: "stderr"}
_FLOCK = struct.Struct("hhqqi0q")


class OutputFiles:
    def __init__(self, folder: Path, size: int) -> None:
        self._folder = folder
        self._digits = len(str(size - 1))
        self._files: dict[tuple[Kind, int], tuple[Path, Log]] = {}
        self._ranks: set[int] = set()
        self._is_shared = self._enter_folder()
        for rank in range(size):
            self._create(rank)
        if self._is_shared:
            notice(f"another job is writing to {folder}, so their lines will mix. Give each its own --output-filename.")

    def write(self, kind: Kind, rank: int, prefix: bytes, data: bytes) -> list[str]:
        """It returns what has gone wrong."""
        problems = []
        if rank not in self._ranks:  # A newcomer to an elastic job.
            try:
                self._create(rank)
            except LaunchError as error:
                problems.append(f"{error} The job goes on without that file.")
        if (kind, rank) in self._files:
            path, log = self._files[kind, rank]
            try:
                with path.open("ab") as file:
                    file.write(log.feed(rank, prefix, data))
            except OSError as error:
                del self._files[kind, rank]
                problems.append(f"cannot write {path}: {error.strerror}. The job goes on, and that file ends here.")
        return problems

    def add_to_all(self, line: bytes) -> None:
        for path, _ in self._files.values():
            with contextlib.suppress(OSError), path.open("ab") as file:  # The next output reports it.
                file.write(line)

    def _enter_folder(self) -> bool:
        """Whether another launcher is in it. The folder itself is locked, so Horovod's layout gains no file."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
            weakref.finalize(self, os.close, descriptor)
            fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            rival = fcntl.fcntl(descriptor, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
        except OSError:  # There are no locks here, or else making the files will say what is wrong.
            return False
        return bool(_FLOCK.unpack(rival)[0] != fcntl.F_UNLCK)

    def _create(self, rank: int) -> None:
        self._ranks.add(rank)
        folder = self._folder / f"rank.{rank:0{self._digits}}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for kind, name in STREAM_NAMES.items():
                (folder / name).open("ab" if self._is_shared else "wb").close()
                self._files[kind, rank] = (folder / name, Log())
        except OSError as error:
            raise LaunchError(
                f"cannot create {error.filename}: {error.strerror}. "
                "--output-filename takes a writable folder that has room."
            ) from None
