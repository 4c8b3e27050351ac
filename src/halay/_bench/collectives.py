"""The time of the collectives other than allreduce, and of each of torch.distributed's calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from halay._bench.contest import Contest
from halay._bench.contestants import NEW_OUTPUT
from halay._bench.figures import Figure, ratio
from halay._bench.turns import Lane, time_in_turns

EXCHANGES = ("broadcast", "allgather", "reducescatter", "alltoall")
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
SHARE_OF_A_TURN = 0.25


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
    """One of torch.distributed's."""
    names = contest.entered_in("torch-distributed")
    return _measure(contest, names, "prepare_collective", collective, size, repeats, turn_seconds, on_repeat)


def measure_exchange(
    contest: Contest, collective: str, size: int, repeats: int, turn_seconds: float, on_repeat: Callable[[int], None]
) -> list[CollectiveResult]:
    """One of `EXCHANGES`, through each library's own call."""
    # A broadcast works in place, so there the two kinds of MPI would be one.
    names = [name for name in contest.entered_in("collectives") if collective != "broadcast" or NEW_OUTPUT not in name]
    return _measure(contest, names, "prepare_exchange", collective, size, repeats, turn_seconds, on_repeat)


def _measure(
    contest: Contest,
    names: Sequence[str],
    preparation: str,
    collective: str,
    size: int,
    repeats: int,
    turn_seconds: float,
    on_repeat: Callable[[int], None],
) -> list[CollectiveResult]:
    contest.take_turns(names, lambda _, job: job.ask(preparation, name=collective, size=size))
    lanes = {name: Lane(name, "time_prepared") for name in names}
    times = time_in_turns(contest, lanes, repeats, turn_seconds * SHARE_OF_A_TURN, on_repeat)
    contest.take_turns(names, lambda _, job: job.ask("drop_prepared"))
    return [CollectiveResult(name, collective, size, seconds) for name, seconds in times.items()]
