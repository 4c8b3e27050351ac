"""The tables with which `--profile` ends."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from halay._errors import list_ranks
from halay._timing.reports import Report
from halay._timing.tally import Cost

_ALL_ROWS, _SLOWEST_ROWS, _QUICKEST_ROWS = 10, 5, 2
_TENSORS = 8
# In shares of the time. Ranks that do the same work differ by less.
_NOTICEABLE = 0.05


class _Row(NamedTuple):
    number: int
    host: str
    computing: float
    communicating: float
    waiting: float
    outside: float

    @property
    def total(self) -> float:
        return self.computing + self.communicating + self.waiting

    def share(self, seconds: float) -> float:
        return seconds / self.total if self.total else 0.0

    @property
    def busy(self) -> float:
        """A share, as the workers of an elastic job live for different times."""
        return self.share(self.computing)


def summarize(reports: Mapping[int, Report], size: int | None, has_failed: bool) -> str:
    """`size` is None for an elastic job, whose reports are those of workers."""
    if not reports:
        return "no profile: no rank has reported. A rank does once it has called init(), or has made a 'halay' group."
    noun = "worker" if size is None else "rank"
    rows = [_row(number, report, has_failed) for number, report in sorted(reports.items())]
    lines = [f"profile{' until the job stopped' * has_failed}, in seconds:", *_table_of_ranks(rows, noun)]
    if silent := sorted(set(range(size or 0)) - reports.keys()):
        lines.append(f"Nothing was heard from {list_ranks(silent)}.")
    lines += [_verdict([row for row in rows if row.total], noun), *_table_of_costs(list(reports.values()), noun)]
    return "\n  ".join(filter(None, lines))


def _row(number: int, report: Report, has_failed: bool) -> _Row:
    """A rank that hangs in its own code makes no further call, and is the one to name."""
    computing, communicating, waiting, outside, tail = report.times
    return _Row(
        number, report.host, computing + tail * has_failed, communicating, waiting, outside + tail * (not has_failed)
    )


def _table_of_ranks(rows: list[_Row], noun: str) -> list[str]:
    def cells(row: _Row) -> list[str]:
        parts = [f"{seconds:.3f} {row.share(seconds):4.0%}" for seconds in row[2:5]]
        return [str(row.number), row.host, *parts, f"{row.outside:.3f}"]

    table = [[noun, "host", "computing", "communicating", "waiting", "outside"]]
    if len(rows) <= _ALL_ROWS:
        return _align([*table, *map(cells, rows)], 2)
    rows = sorted(rows, key=lambda row: -row.busy)
    middle = rows[_SLOWEST_ROWS:-_QUICKEST_ROWS]
    mean = _Row(0, "(mean)", *(statistics.fmean(column) for column in zip(*(row[2:] for row in middle), strict=True)))
    table += [*map(cells, rows[:_SLOWEST_ROWS]), [f"{len(middle)} more", *cells(mean)[1:]]]
    return _align([*table, *map(cells, rows[-_QUICKEST_ROWS:])], 2)


def _verdict(rows: list[_Row], noun: str) -> str:
    if not rows:
        return f"No {noun} has made a collective after its set-up."
    if len(rows) == 1:
        return ""
    # A worker that was lost at once has a share too, which means little.
    longest = max(row.total for row in rows)
    slowest = max(rows, key=lambda row: (row.total >= longest * _NOTICEABLE, row.busy))
    others = statistics.median(row.busy for row in rows if row is not slowest)
    close = ", but only just" * (slowest.busy - others < _NOTICEABLE)
    return (
        f"The slowest is {noun} {slowest.number} ({slowest.host}){close}: it computed for {slowest.busy:.0%} of the "
        f"time, and the others for {others:.0%}."
    )


def _table_of_costs(reports: Sequence[Report], noun: str) -> list[str]:
    by_title: dict[str, list[Cost]] = {}
    for report in reports:
        for cost in report.costs:
            by_title.setdefault(cost.title, []).append(cost)
    means = []
    for title, costs in by_title.items():
        calls, size, moving, waiting = map(statistics.fmean, zip(*(cost[1:] for cost in costs), strict=True))
        means.append(Cost(title, round(calls), round(size), moving, waiting))
    if not means:
        return []
    shown = sorted(means, key=lambda cost: -cost.moving)[:_TENSORS]
    if (most_waited := max(means, key=lambda cost: cost.waiting)) not in shown:
        shown.append(most_waited)
    table = [[f"costliest, for each {noun}", "calls", "bytes", "moving", "waiting"]]
    table += [[c.title, str(c.calls), _bytes(c.size), f"{c.moving:.3f}", f"{c.waiting:.3f}"] for c in shown]
    return _align(table, 1)


def _bytes(size: int) -> str:
    power = min(4, max(0, size.bit_length() - 1) // 10)
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{size} B"


def _align(table: list[list[str]], words: int) -> list[str]:
    """The first columns hold words, and the rest numbers."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join(f"{cell:{'<' if index < words else '>'}{widths[index]}}" for index, cell in enumerate(row))
        for row in table
    ]
