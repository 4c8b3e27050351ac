"""The launcher's end of the timeline and of `--profile`. It lasts through restarts."""

import contextlib

from halay._config import Timing
from halay._launch.job import Job, LaunchError
from halay._timing.reports import Report
from halay._timing.summary import summarize
from halay._timing.trace_file import TraceFile


class Collector:
    def __init__(self, job: Job, timing: Timing) -> None:
        self._size = None if job.is_elastic else len(job.placements)
        self._profiles = timing.profiles
        self._unfinished: dict[int, bytes] = {}
        self._reports: dict[int, bytes] = {}  # The latest of each rank.
        try:
            self._file = TraceFile(timing.launchers_timeline, timing.origin) if timing.launchers_timeline else None
        except ValueError as error:
            raise LaunchError(str(error)) from None

    def feed(self, rank: int, data: bytes) -> None:
        """Empty data ends the rank's stream."""
        *lines, rest = (self._unfinished.pop(rank, b"") + data).split(b"\n")
        if rest and data:
            self._unfinished[rank] = rest
        for line in lines:
            if line.startswith(b"["):
                self._reports[rank] = line
        if self._file:
            self._file.add(b"".join([line + b"\n" for line in lines if line.startswith(b"{")]))

    def conclude(self, has_failed: bool) -> str:
        """The summary of this attempt, if one is wanted."""
        reports = {}
        while self._reports:
            rank, line = self._reports.popitem()
            with contextlib.suppress(ValueError, TypeError):  # mpirun may mix it with the rank's own output.
                reports[rank] = Report.decode(line)
        return summarize(reports, self._size, has_failed) if self._profiles else ""
