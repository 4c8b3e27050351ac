"""What was split and where the time went, and the report that says so."""

import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterator

from halay._diagnosis.presence import presence
from halay._errors import notice

# A model of many layers may have as many reasons, and the first few tell the story.
_NOTICES = 3
_LISTED = 6
_WORTHWHILE_GAIN = 1.1


class Ledger:
    def __init__(self) -> None:
        self._split: collections.Counter[str] = collections.Counter()
        self._unsplit: dict[str, str] = {}
        self._remarks: list[str | Callable[[], str]] = []
        self._alone = ""
        self._began = self._ended = 0.0
        self._waited = 0.0  # Before the clock started, and then in all.
        self._sharing = self._saved = self._checking = 0.0
        self._is_timing = False

    def start_clock(self) -> None:
        self._began, self._waited = time.monotonic(), presence.seconds_waited()

    def stop_clock(self) -> None:
        if not self._ended:
            self._ended, self._waited = time.monotonic(), presence.seconds_waited() - self._waited

    @property
    def has_split(self) -> bool:
        return bool(self._split)

    def note_split(self, what: str, calls: int = 1) -> None:
        self._split[what] += calls

    def note_unsplit(self, what: str, reason: str, instead: str = "Every rank computes all of it") -> None:
        """`reason` completes "it is not split, because ..."."""
        if what not in self._unsplit:
            self._unsplit[what] = reason
            if len(self._unsplit) <= _NOTICES:
                notice(f"{what} is not split by rows, because {reason}. {instead}.")

    def note_alone(self, reason: str) -> None:
        self._alone = reason
        notice(f"{reason}. Rank 0 goes on alone, which gives the right result at one rank's speed.")

    def remark(self, line: str | Callable[[], str]) -> None:
        """A line of its own in the report, or a function that gives it at the end."""
        if line not in self._remarks:
            self._remarks.append(line)

    @contextlib.contextmanager
    def sharing(self, gain: float, at_most: float = math.inf) -> Iterator[list[float]]:
        """Around this rank's share of some work, all of which would take it `gain` times as long.

        Seconds beyond `at_most` are taken for work that is not shared. The list holds the others afterwards.
        """
        with self._timing() as busy:
            yield busy
        busy[0] = min(busy[0], at_most)
        self._sharing += busy[0]
        self._saved += busy[0] * (gain - 1)

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        with self._timing() as busy:
            yield
        self._checking += busy[0]

    @contextlib.contextmanager
    def _timing(self) -> Iterator[list[float]]:
        """Gives the seconds spent here, less those spent waiting. Time that is being counted is not counted twice."""
        busy = [0.0]
        if self._is_timing or self._ended:
            yield busy
            return
        self._is_timing, began = True, time.monotonic() - presence.seconds_waited()
        try:
            yield busy
        finally:
            self._is_timing = False
            busy[0] = max(0.0, time.monotonic() - presence.seconds_waited() - began)

    def report(self, flag: str, size: int) -> str:
        if size == 1:
            return f"{flag} had one rank, so the script ran as it does by itself."
        total = time.monotonic() - self._began
        lines = [f"{flag} on {size} ranks took {total:.1f} s."]
        split = [f"{what} ({calls:,} call{'s' * (calls > 1)})" for what, calls in self._split.most_common()]
        lines.append(f"Split: {', '.join(_first(split)) or 'nothing'}.")
        lines += _first([f"Not split: {what}, because {reason}." for what, reason in self._unsplit.items()])
        lines += [line if isinstance(line, str) else line() for line in self._remarks]
        if self._alone:
            lines.append(f"Rank 0 ran alone after {self._ended - self._began:.1f} s, because {self._alone}.")
        rest = max(0.0, total - self._sharing - self._checking - self._waited)
        lines.append(
            f"Rank 0's time: {self._sharing:.1f} s computing its share, {self._waited:.1f} s exchanging and waiting, "
            f"{self._checking:.1f} s checking, {rest:.1f} s in the rest of the script."
        )
        if flag != "--shard":  # That is for a model which one rank could not train at all.
            lines.append(self._verdict(flag, total, rest))
        return "\n  ".join(lines)

    def _verdict(self, flag: str, total: float, rest: float) -> str:
        alone = rest + self._sharing + self._saved
        if alone >= _WORTHWHILE_GAIN * total:
            return f"One rank alone would have taken about {alone:.1f} s, or {alone / total:.1f} times as long."
        if not self._split:
            advice = "No model call could be split."
        elif rest > self._sharing + self._waited:
            advice = "Most of it is outside the model."
            if flag != "--split-data":
                advice += " If that is loading data and not starting up, try --split-data."
        else:
            advice = "A larger batch gives each rank more to compute between two exchanges."
        return f"Distribution didn't pay: one rank alone would have taken about {alone:.1f} s. {advice}"


def _first(items: list[str]) -> list[str]:
    return items if len(items) <= _LISTED else [*items[:_LISTED], f"and {len(items) - _LISTED} more"]


ledger = Ledger()
