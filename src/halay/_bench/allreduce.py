"""The time of one in-place float32 sum, for every contestant."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from halay._bench.contest import Contest, rotated
from halay._bench.figures import Figure, calls_per_batch, ratio, samples_per_turn, slowest_rank_median
from halay._bench.job import Job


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
    names = contest.entered_in("allreduce")
    latest = contest.take_turns(names, lambda _, job: _time(job, size, calls=1, batches=3))

    def turn(name: str, job: Job) -> float:
        calls = calls_per_batch(latest[name])
        return _time(job, size, calls, samples_per_turn(calls * latest[name], turn_seconds))

    # A turn that isn't counted: the first estimate comes from cold code, and may be far too high.
    latest = contest.take_turns(names, turn)
    history = []
    for repeat in range(repeats):
        on_repeat(repeat)
        latest = contest.take_turns(rotated(names, repeat), turn)
        history.append(latest)
    return [
        AllreduceResult(name, size, Figure.of([times[name] for times in history])) for name in names if name in latest
    ]


def _time(job: Job, size: int, calls: int, batches: int) -> float:
    return slowest_rank_median(job.ask("time_allreduce", size=size, calls=calls, batches=batches))
