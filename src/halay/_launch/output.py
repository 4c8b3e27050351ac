"""Where the ranks' output goes: the launcher's own streams, and the files of `--output-filename`."""

import codecs
import contextlib
import math
import os
import select
import stat
import sys
import time
from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from halay._config import COLLECTED_VARIABLE, read_timing
from halay._errors import notice
from halay._launch.job import Job, LaunchError
from halay._launch.lines import Log, Screen
from halay._launch.link import MPIRUN, Kind

if TYPE_CHECKING:
    from halay._launch.collector import Collector

_STREAMS = {Kind.STDOUT: "stdout", Kind.STDERR: "stderr"}
_BLOCKED_CHECK_MILLISECONDS = 200


class Output:
    def __init__(self, job: Job, out: TextIO | None = None, errors: TextIO | None = None) -> None:
        """`out` and `errors` take the place of this process's own streams."""
        self.collector: Collector | None = None
        if COLLECTED_VARIABLE in job.environment:
            from halay._launch import collector  # Other jobs start sooner without it.

            self.collector = collector.Collector(job, read_timing(job.environment))
        self._timestamps = job.timestamps
        self._is_one_program = job.is_one_program
        self._folder = Path(job.output_folder).absolute() if job.output_folder else None
        self._digits = len(str(max(1, len(job.placements)) - 1))
        self._files: dict[tuple[Kind, int], tuple[Path, Log]] = {}
        self._ranks_with_files: set[int] = set()
        for rank in range(max(1, len(job.placements))):
            self._create_files(rank)
        stdout = _Console(sys.stdout if out is None else out, sys.__stdout__)
        stderr = _Console(sys.stderr if errors is None else errors, sys.__stderr__)
        # Two streams into one terminal or file must be merged as one, or their lines could mix.
        self._consoles = {Kind.STDOUT: stdout, Kind.STDERR: stdout if stdout.is_same_as(stderr) else stderr}

    @property
    def reader_left(self) -> bool:
        return any(console.reader_left for console in self._consoles.values())

    def wait_for_readers_until(self, deadline: float) -> None:
        for console in self._consoles.values():
            console.deadline = min(console.deadline, deadline)

    def write(self, kind: Kind, rank: int, data: bytes) -> None:
        speaker = "mpirun" if rank == MPIRUN else rank
        prefix = f"{time.asctime() if self._timestamps else ''}[{speaker}]<{_STREAMS[kind]}>:".encode()
        if rank != MPIRUN:
            try:
                self._create_files(rank)  # For a newcomer to an elastic job.
            except LaunchError as error:
                self.say(f"{error} The job goes on without that file.")
        if (kind, rank) in self._files:
            path, log = self._files[kind, rank]
            try:  # Opened for each write, so that the number of ranks is not bound by the descriptor limit.
                with path.open("ab") as file:
                    file.write(log.feed(rank, prefix, data))
            except OSError as error:
                del self._files[kind, rank]
                self.say(f"cannot write {path}: {error.strerror}. The job goes on, and that file ends here.")
        if self._is_one_program and rank != MPIRUN:
            if rank != 0:
                return
            prefix = f"{time.asctime()} ".encode() if self._timestamps else b""
        self._consoles[kind].write((kind, rank), prefix, data)

    def say(self, text: str) -> None:
        """A notice of the launcher's own, which keeps clear of the ranks' unfinished lines."""
        self._consoles[Kind.STDERR].write("launcher", b"", f"halay: {text}\n".encode(errors="replace"))

    def announce_restart(self, text: str) -> None:
        """The files go on, so each gets the line too."""
        self.say(text)
        for path, _ in self._files.values():
            with contextlib.suppress(OSError), path.open("ab") as file:  # The next output reports it.
                file.write(f"halay: {text}\n".encode())

    def _create_files(self, rank: int) -> None:
        if self._folder is None or rank in self._ranks_with_files:
            return
        self._ranks_with_files.add(rank)
        folder = self._folder / f"rank.{rank:0{self._digits}}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for kind, name in _STREAMS.items():
                (folder / name).write_bytes(b"")
                self._files[kind, rank] = (folder / name, Log())
        except OSError as error:
            raise LaunchError(
                f"cannot create {error.filename}: {error.strerror}. --output-filename takes a writable folder."
            ) from None


class _Console:
    """The launcher's standard output or standard error."""

    def __init__(self, stream: TextIO | None, original: TextIO | None) -> None:
        self.reader_left = False
        self.deadline = math.inf
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._lines: Log | Screen = Log()
        self._descriptor: int | None = None
        # A notebook or `redirect_stdout` puts an object in the stream's place, and expects text there.
        if stream is not None and stream is original:
            with contextlib.suppress(OSError):
                stream.flush()
            self._descriptor = stream.fileno()
            self._is_file = stat.S_ISREG(os.fstat(self._descriptor).st_mode)
            if stream.isatty() and os.environ.get("TERM") != "dumb":
                self._lines = Screen(os.get_terminal_size(self._descriptor).columns or 80)

    def is_same_as(self, other: "_Console") -> bool:
        if self._descriptor is None or other._descriptor is None:
            return self._stream is other._stream
        return os.path.sameopenfile(self._descriptor, other._descriptor)

    def write(self, source: Hashable, prefix: bytes, data: bytes) -> None:
        if self._stream is None:
            return
        data = self._lines.feed(source, prefix, data, time.monotonic())
        try:
            if self._descriptor is None:
                self._stream.write(self._decoder.decode(data))
                self._stream.flush()
            else:
                self._write_all(self._descriptor, memoryview(data))
        except OSError as error:
            self._stream = None
            self.reader_left = isinstance(error, BrokenPipeError)
            if not isinstance(error, BrokenPipeError | TimeoutError):
                notice(f"cannot write the ranks' output: {error.strerror}. The job goes on without it.")

    def _write_all(self, descriptor: int, data: memoryview) -> None:
        # A write of PIPE_BUF after a poll does not block, so a stalled reader cannot hold up a stop.
        step = len(data) if self._is_file else select.PIPE_BUF
        poll = select.poll()
        poll.register(descriptor, select.POLLOUT)
        while data:
            if poll.poll(_BLOCKED_CHECK_MILLISECONDS):
                with contextlib.suppress(BlockingIOError):
                    data = data[os.write(descriptor, data[:step]) :]
            elif time.monotonic() > self.deadline:
                raise TimeoutError
