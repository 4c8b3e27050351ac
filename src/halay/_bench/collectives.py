"""The time of each of torch.distributed's calls, on every back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from halay._bench.contest import Contest, rotated
from halay._bench.figures import Figure, calls_per_batch, ratio, samples_per_turn, slowest_rank_median
from halay._bench.job import Job

_WITH_DATA = (
    "all_reduce",
    "broadcast",
    "reduce",
    "all_gather",
    "all_gather_single",
    "gather",
    "scatter",
    "reduce_scatter",
    "reduce_scatter_single",
    "all_to_all",
    "all_to_all_single",
    "ping_pong",
)
# Whole turns for so many calls would take a quarter of an hour.
_SHARE_OF_A_TURN = 0.25


@dataclass(frozen=True)
class CollectiveResult:
    contestant: str
    collective: str
    size: int  # in bytes
    seconds: Figure


@dataclass(frozen=True)
class CollectiveRatio:
    contestant: str
    collective: str
    size: int
    compared_with: str
    ratio: Figure  # the contestant's time divided by that of `compared_with`


def cases(sizes: Sequence[int]) -> list[tuple[str, int]]:
    return [*((collective, size) for collective in _WITH_DATA for size in sizes), ("barrier", 0)]


def compare_collectives(results: Sequence[CollectiveResult], base: str) -> list[CollectiveRatio]:
    times = {(row.collective, row.size): row.seconds.repeats for row in results if row.contestant == base}
    return [
        CollectiveRatio(row.contestant, row.collective, row.size, base, ratio(row.seconds.repeats, base_times))
        for row in results
        if row.contestant != base and (base_times := times.get((row.collective, row.size)))
    ]


def measure_collective(
    contest: Contest, collective: str, size: int, repeats: int, turn_seconds: float, on_repeat: Callable[[int], None]
) -> list[CollectiveResult]:
    def prepare(name: str, job: Job) -> float:
        job.ask("prepare_collective", name=collective, size=size)
        return _time(job, calls=1, batches=3)

    def turn(name: str, job: Job) -> float:
        calls = calls_per_batch(latest[name])
        return _time(job, calls, samples_per_turn(calls * latest[name], turn_seconds * _SHARE_OF_A_TURN))

    names = contest.entered_in("collectives")
    latest = contest.take_turns(names, prepare)
    # The first estimate of a quick call comes from cold code, and may be far too high.
    latest |= contest.take_turns([name for name in latest if calls_per_batch(latest[name]) > 1], turn)
    history = []
    for repeat in range(repeats):
        on_repeat(repeat)
        latest = contest.take_turns(rotated(names, repeat), turn)
        history.append(latest)
    return [
        CollectiveResult(name, collective, size, Figure.of([times[name] for times in history]))
        for name in names
        if name in latest
    ]


def _time(job: Job, calls: int, batches: int) -> float:
    return slowest_rank_median(job.ask("time_collective", calls=calls, batches=batches))
