"""How Halay's time and memory grow when the work does: with more tensors, more bytes or more ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from halay._bench.contest import open_contest
from halay._bench.contestants import halay_alone
from halay._bench.figures import Figure, ratio
from halay._bench.job import JobFailure
from halay._bench.sizes import format_size
from halay._bench.turns import Lane, time_in_turns

LARGEST = 1 << 30
_USUAL_SIZE, _TENSORS, _RANKS = 128 << 20, (200, 2000), (4, 32)


class Size(NamedTuple):
    label: str
    ranks: int
    amount: int  # bytes or tensors, on each rank


class Growth(NamedTuple):
    title: str
    framework: str
    way: str  # as `rank.loads.Load` knows it
    usual: Size
    large: Size


@dataclass(frozen=True)
class ScaleResult:
    title: str
    labels: tuple[str, str]
    seconds: tuple[Figure, Figure]
    memory: tuple[int, int]  # in bytes, of all ranks together, beyond their tensors
    work_growth: float
    time_growth: Figure


def growths(ranks: int) -> list[Growth]:
    tensors = [Size(f"{count:,} tensors", ranks, count) for count in _TENSORS]
    ways = {"optimizer": "optimizer step", "grouped": "grouped allreduce", "named": "named asynchronous calls"}
    sizes = [Size(format_size(size), ranks, size) for size in (_USUAL_SIZE, LARGEST)]
    crowds = {size: [Size(f"{count} ranks", count, size) for count in _RANKS] for size in (4, 1 << 20)}
    return [
        *(Growth(title, "torch", way, *tensors) for way, title in ways.items()),
        Growth("allreduce", "numpy", "allreduce", *sizes),
        *(Growth(f"allreduce of {format_size(size)}", "numpy", "allreduce", *each) for size, each in crowds.items()),
    ]


def measure_growth(
    growth: Growth, repeats: int, turn_seconds: float, timeout: float, on_repeat: Callable[[int], None]
) -> ScaleResult:
    usual, large = growth.usual, growth.large
    sizes = {size.label: size for size in (usual, large)}
    contestants = [halay_alone(size.label, growth.framework, size.ranks) for size in sizes.values()]
    with open_contest(contestants, usual.ranks, timeout) as contest:
        contest.take_turns(
            list(sizes), lambda name, job: job.ask("prepare_load", way=growth.way, amount=sizes[name].amount)
        )
        lanes = {name: Lane(name, "time_prepared") for name in sizes}
        times = time_in_turns(contest, lanes, repeats, turn_seconds, on_repeat)
        memory = contest.take_turns(list(sizes), lambda _, job: sum(job.ask("conclude_load")))
    for name, reason in contest.failures.items():
        raise JobFailure(f"with {name}: {reason}")
    return ScaleResult(
        growth.title,
        (usual.label, large.label),
        (times[usual.label], times[large.label]),
        (memory[usual.label], memory[large.label]),
        large.ranks * large.amount / (usual.ranks * usual.amount),
        ratio(times[large.label].repeats, times[usual.label].repeats),
    )
