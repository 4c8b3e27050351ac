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
from halay._launch.job import Job
from halay._launch.lines import Log, Screen
from halay._launch.link import MPIRUN, Kind
from halay._launch.output_files import STREAM_NAMES, OutputFiles

if TYPE_CHECKING:
    from halay._launch.collector import Collector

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
        stdout = _Console(sys.stdout if out is None else out, sys.__stdout__)
        stderr = _Console(sys.stderr if errors is None else errors, sys.__stderr__)
        # Two streams into one terminal or file must be merged as one, or their lines could mix.
        self._consoles = {Kind.STDOUT: stdout, Kind.STDERR: stdout if stdout.is_same_as(stderr) else stderr}
        self._files: OutputFiles | None = None
        if job.output_folder:
            self._files = OutputFiles(Path(job.output_folder).absolute(), max(1, len(job.placements)))

    @property
    def reader_left(self) -> bool:
        return any(console.reader_left for console in self._consoles.values())

    def wait_for_readers_until(self, deadline: float) -> None:
        for console in self._consoles.values():
            console.deadline = min(console.deadline, deadline)

    def write(self, kind: Kind, rank: int, data: bytes) -> None:
        speaker = "mpirun" if rank == MPIRUN else rank
        prefix = f"{time.asctime() if self._timestamps else ''}[{speaker}]<{STREAM_NAMES[kind]}>:".encode()
        if self._files and rank != MPIRUN:
            for problem in self._files.write(kind, rank, prefix, data):
                self.say(problem)
        if self._is_one_program and rank != MPIRUN:
            if rank != 0:
                return
            prefix = f"{time.asctime()} ".encode() if self._timestamps else b""
        if complaint := self._consoles[kind].write((kind, rank), prefix, data):
            self.say(complaint)

    def say(self, text: str) -> None:
        """A notice of the launcher's own, which keeps clear of the ranks' unfinished lines."""
        self._consoles[Kind.STDERR].write("launcher", b"", f"halay: {text}\n".encode(errors="replace"))

    def announce_restart(self, text: str) -> None:
        """The files go on, so each gets the line too."""
        self.say(text)
        if self._files:
            self._files.add_to_all(f"halay: {text}\n".encode())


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

    def write(self, source: Hashable, prefix: bytes, data: bytes) -> str | None:
        """It returns what has gone wrong, if the user should hear of it."""
        if self._stream is None:
            return None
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
                return f"cannot write the ranks' output: {error.strerror}. The job goes on without it."
        return None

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
