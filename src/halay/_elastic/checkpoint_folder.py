"""One state's files in the checkpoint folder.

Two jobs' rank 0 may write at once, as when the old one's host is cut off. So no name is used twice, the commit's number
in it gives the order, and a writer removes nothing that is newer than its own file.
"""

import contextlib
import os
import re
import secrets
import stat
import tempfile
from pathlib import Path
from typing import NamedTuple

from halay._elastic import checkpoint_file
from halay._elastic.checkpoint_file import DamagedError, NewerVersionError
from halay._elastic.packing import Packed
from halay._errors import notice

KEPT = 3

_WHOLE, _PARTIAL, _DAMAGED = ".ckpt", ".partial", ".damaged"


class Entry(NamedTuple):
    """Hosts that see equal entries see one file, or copies of it."""

    commit: int
    modified: int
    name: str
    size: int


class Folder:
    def __init__(self, path: Path, state_number: int) -> None:
        self.path = path
        self._prefix = f"state{state_number}-commit"

    def probe(self) -> None:
        """Raise OSError unless files can be written."""
        self.path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self.path, buffering=0) as file:
            file.write(b"?")

    def entries(self, suffix: str = _WHOLE) -> list[Entry]:
        """Newest first."""
        found = []
        for path in self.path.iterdir():
            if match := re.fullmatch(rf"{self._prefix}(\d+)-\w+{re.escape(suffix)}", path.name):
                with contextlib.suppress(FileNotFoundError):
                    if stat.S_ISREG((status := path.stat()).st_mode):  # Opening a pipe would wait for ever.
                        found.append(Entry(int(match[1]), status.st_mtime_ns, path.name, status.st_size))
        return sorted(found, reverse=True)

    def add(self, commit: int, packed: Packed) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self._remove_partial(commit)  # First, as they may be what fills the disk.
        partial = self.path / f"{self._prefix}{commit:010}-{secrets.token_hex(4)}{_PARTIAL}"
        try:
            checkpoint_file.write(partial, packed)
            partial.rename(partial.with_suffix(_WHOLE))
        finally:
            partial.unlink(missing_ok=True)
        self._flush_names()
        self._prune(commit)

    def set_aside(self, entry: Entry) -> None:
        with contextlib.suppress(OSError):  # Another host may have been first. If it stays, it is skipped again.
            (self.path / entry.name).rename(self.path / (entry.name + _DAMAGED))

    def _remove_partial(self, commit: int) -> None:
        """What killed writers have left."""
        for entry in self.entries(_PARTIAL):
            if entry.commit < commit:
                with contextlib.suppress(OSError):
                    (self.path / entry.name).unlink()

    def _flush_names(self) -> None:
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            with contextlib.suppress(OSError):  # Some network file systems cannot do it for a folder.
                os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def _prune(self, commit: int) -> None:
        for entry in [entry for entry in self.entries() if entry.commit <= commit][KEPT:]:
            path = self.path / entry.name
            with contextlib.suppress(OSError, NewerVersionError):
                try:
                    checkpoint_file.verify(path)
                except DamagedError as error:
                    notice(f"the old checkpoint {path} {error}. It is kept, with {_DAMAGED} added to its name.")
                    self.set_aside(entry)
                else:
                    path.unlink()
