"""The time of one in-place float32 sum, for every contestant."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from halay._bench.contest import Contest
from halay._bench.figures import Figure, ratio
from halay._bench.turns import Lane, time_in_turns


@dataclass(frozen=True)
class AllreduceResult:
    contestant: str
    size: int  # in bytes
    seconds: Figure


@dataclass(frozen=True)
class AllreduceRatio:
    contestant: str
    size: int
    compared_with: str
    ratio: Figure  # the contestant's time divided by that of `compared_with`


def compare_with_first(results: Sequence[AllreduceResult]) -> list[AllreduceRatio]:
    first = {row.size: row for row in results if row.contestant == results[0].contestant}
    return [
        AllreduceRatio(row.contestant, row.size, base.contestant, ratio(row.seconds.repeats, base.seconds.repeats))
        for row in results
        if row is not (base := first[row.size])
    ]


def measure_allreduce(
    contest: Contest, size: int, repeats: int, turn_seconds: float, on_repeat: Callable[[int], None]
) -> list[AllreduceResult]:
    lanes = {name: Lane(name, "time_allreduce", {"size": size}) for name in contest.entered_in("allreduce")}
    times = time_in_turns(contest, lanes, repeats, turn_seconds, on_repeat)
    return [AllreduceResult(name, size, seconds) for name, seconds in times.items()]
