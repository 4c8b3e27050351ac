"""How a rank's figures and a scribe's events reach the launcher: as lines, in a pipe that the agent passes on."""

import contextlib
import json
import os
import select
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from halay._diagnosis.threads import start_unseen
from halay._timing.recorder import Books
from halay._timing.tally import Cost, Tally, Times

# A rank that is killed cannot report, so each does so all the time: often at first, and then seldom.
_LEAST_SECONDS, _MOST_SECONDS, _SHARE_OF_AGE = 0.1, 2.0, 0.02
_READER_SECONDS = 2.0
# With room for base64, which a way through mpirun needs.
_REPORT_BYTES = select.PIPE_BUF * 2 // 3


class Report(NamedTuple):
    """All of one rank's time so far."""

    host: str
    times: Times
    costs: list[Cost]

    def encode(self) -> bytes:
        """A JSON array, unlike an event."""
        times = [round(seconds, 6) for seconds in self.times]
        costs = [(*cost[:3], round(cost.moving, 6), round(cost.waiting, 6)) for cost in self.costs]
        while len(line := json.dumps([self.host, times, costs], separators=(",", ":")).encode()) > _REPORT_BYTES:
            costs.pop()
        return line + b"\n"

    @classmethod
    def decode(cls, line: bytes) -> "Report":
        host, times, costs = json.loads(line)
        return cls(host, Times(*times), [Cost(*cost) for cost in costs])


class Pipe:
    """A rank and its scribe share it. So lines go in pieces that the kernel keeps whole."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.has_failed = False

    def add(self, lines: bytes) -> None:
        start = 0
        try:
            while start < len(lines):
                end = lines.rfind(b"\n", start, start + select.PIPE_BUF) + 1 or lines.index(b"\n", start) + 1
                start += os.write(self._descriptor, lines[start:end])
        except OSError:  # The launcher has gone.
            self.has_failed = True

    def offer(self, line: bytes) -> None:
        """It gives up if the launcher does not read."""
        poller = select.poll()
        poller.register(self._descriptor, select.POLLOUT)
        if poller.poll(_READER_SECONDS * 1000):
            self.add(line)


class Reporter:
    def __init__(self, books: Books, host: str, send: Callable[[bytes], None]) -> None:
        self._books, self._host, self._send = books, host, send
        self._began = time.monotonic()
        self._sending = threading.RLock()  # So that no report overtakes a later one.
        self._tally = books.tally = Tally(self._began - _age_of_process())
        start_unseen(self._run)

    def report(self) -> None:
        # In a signal handler, this thread may hold the books that the other is waiting for.
        if self._sending.acquire(timeout=2 * _READER_SECONDS):
            try:
                with self._books.lock:
                    self._tally.advance(time.monotonic())
                    report = Report(self._host, self._tally.times(), self._tally.costliest())
                self._send(report.encode())
            finally:
                self._sending.release()

    def _run(self) -> None:
        while True:
            self.report()
            time.sleep(min(_MOST_SECONDS, max(_LEAST_SECONDS, (time.monotonic() - self._began) * _SHARE_OF_AGE)))


def _age_of_process() -> float:
    with contextlib.suppress(OSError), open("/proc/self/stat", "rb") as file:
        ticks = int(file.read().rpartition(b") ")[2].split()[19])
        return max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"))
    return 0.0
