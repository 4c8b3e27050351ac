"""Adds up where one rank's time goes. It does no I/O, and reads no clock."""

import heapq
from collections.abc import Hashable
from typing import NamedTuple

from halay._timing.contents import Contents

_MAX_TITLES = 16384
_REPORTED_BY_MOVING, _REPORTED_BY_WAITING = 12, 3


class Cost(NamedTuple):
    title: str
    calls: int
    size: int
    moving: float
    waiting: float


class Times(NamedTuple):
    computing: float
    communicating: float
    waiting: float
    outside: float  # Before the first collective, and between two sessions.
    tail: float  # Since the last collective. Whether that is work shows only when the job ends.


class Tally:
    def __init__(self, began: float) -> None:
        self.started_at: float | None = None
        # The threads that wait in a call, and the engines that move data.
        self.blocked: set[Hashable] = set()
        self.movers: set[Hashable] = set()
        # The calls whose end a framework awaits by itself. The script may or may not be blocked in that.
        self.awaited: set[Hashable] = set()
        self.waiting = 0.0
        self._last = began
        self._computing = self._communicating = self._outside = self._tail = 0.0
        self._perhaps_communicating = self._perhaps_waiting = 0.0
        self._recent: dict[tuple[Contents, str | None], list[float]] = {}
        self._costs: dict[str, list[float]] = {}

    def advance(self, now: float) -> None:
        """Call it before each change."""
        elapsed, self._last = now - self._last, now
        if self.started_at is None:
            self._outside += elapsed
        elif self.blocked and self.movers:
            self._communicating += elapsed
        elif self.blocked:
            self.waiting += elapsed
        elif self.awaited and self.movers:
            self._perhaps_communicating += elapsed
        elif self.awaited:
            self._perhaps_waiting += elapsed
        else:
            self._tail += elapsed

    def start(self, now: float) -> None:
        if self.started_at is None:
            self.started_at, self._outside, self._tail = now, self._outside + self._tail, 0.0

    def pause(self, now: float) -> None:
        self.advance(now)
        self.started_at = None
        self.awaited.clear()

    def note_activity(self) -> None:
        """The script has made a call, so it was running until now."""
        if self.started_at is not None:
            self._computing += self._tail + self._perhaps_communicating + self._perhaps_waiting
            self._tail = self._perhaps_communicating = self._perhaps_waiting = 0.0

    def settle(self, ran_for: float) -> None:
        """The last awaited call has ended. Since making it, its thread has been on a core for this long."""
        if doubtful := self._perhaps_communicating + self._perhaps_waiting:
            blocked = max(0.0, 1 - ran_for / doubtful)
            self._communicating += self._perhaps_communicating * blocked
            self.waiting += self._perhaps_waiting * blocked
            self._computing += doubtful * (1 - blocked)
            self._perhaps_communicating = self._perhaps_waiting = 0.0

    def recount_as_communicating(self, seconds: float) -> None:
        self.waiting -= seconds
        self._communicating += seconds

    def add(self, contents: Contents, name: str | None, moving: float, waiting: float) -> None:
        """Its time is dealt out to the tensors later, as one call may have thousands."""
        if (sums := self._recent.get((contents, name))) is None:
            if len(self._recent) >= _MAX_TITLES:
                self._deal_out()
            sums = self._recent[contents, name] = [0, 0.0, 0.0]
        sums[0] += 1
        sums[1] += moving
        sums[2] += waiting

    def times(self) -> Times:
        communicating, waiting = self._communicating + self._perhaps_communicating, self.waiting + self._perhaps_waiting
        return Times(self._computing, communicating, waiting, self._outside, self._tail)

    def costliest(self) -> list[Cost]:
        self._deal_out()
        titles = self._top(_REPORTED_BY_MOVING, 2) + self._top(_REPORTED_BY_WAITING, 3)
        chosen = {title: self._costs[title] for title in titles}
        return [Cost(title, int(sums[0]), int(sums[1]), sums[2], sums[3]) for title, sums in chosen.items()]

    def _deal_out(self) -> None:
        recent, self._recent = self._recent, {}
        for (contents, name), (calls, moving, waiting) in recent.items():
            for title, size in contents.parts(name):
                share = size / contents.size if contents.size else 1.0
                sums = self._costs.setdefault(title, [0, 0, 0.0, 0.0])
                sums[0] += calls
                sums[1] += calls * size
                sums[2] += moving * share
                sums[3] += waiting * share
        if len(self._costs) > _MAX_TITLES:  # Some scripts make up a name for each call.
            kept = self._top(_MAX_TITLES // 2, 2) + self._top(_MAX_TITLES // 8, 3)
            self._costs = {title: self._costs[title] for title in kept}

    def _top(self, count: int, column: int) -> list[str]:
        return heapq.nlargest(count, self._costs, key=lambda title: self._costs[title][column])
