"""Gives quick calls their turns, in an order that rotates, and sizes each turn by the one before."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

from halay._bench.contest import Contest, rotated
from halay._bench.figures import Figure, calls_per_batch, samples_per_turn, slowest_rank_median

K = TypeVar("K", bound=Hashable)
_SHARE_FOR_WARMING = 0.25
_MOST_OVERRUN = 3


class Lane(NamedTuple):
    """A contestant, and a task of its ranks that times some batches of calls."""

    contestant: str
    task: str
    arguments: Mapping[str, Any] = {}


def time_in_turns(
    contest: Contest, lanes: Mapping[K, Lane], repeats: int, turn_seconds: float, on_repeat: Callable[[int], None]
) -> dict[K, Figure]:
    """The seconds a call in each lane whose contestant has not failed."""
    latest: dict[K, float] = {}

    def turn(key: K, seconds: float) -> float:
        name, task, arguments = lanes[key]
        calls = calls_per_batch(latest[key]) if key in latest else 1
        batches = _batches(calls * latest[key], seconds) if key in latest else 2
        answers = contest.take_turns([name], lambda _, job: job.ask(task, calls=calls, batches=batches, **arguments))
        latest[key] = slowest_rank_median(answers[name]) if answers else seconds
        return latest[key]

    for key in lanes:
        # Not counted. The first estimate of a quick call comes from cold code, and may be far too high.
        if calls_per_batch(turn(key, turn_seconds)) > 1:
            turn(key, turn_seconds * _SHARE_FOR_WARMING)
    times: dict[K, list[float]] = {key: [] for key in lanes}
    for repeat in range(repeats):
        on_repeat(repeat)
        for key in rotated(list(lanes), repeat):
            times[key].append(turn(key, turn_seconds))
    return {key: Figure.of(each) for key, each in times.items() if lanes[key].contestant not in contest.failures}


def _batches(seconds_per_batch: float, turn_seconds: float) -> int:
    """A call that is longer than a turn gets its median from the repeats alone."""
    affordable = max(1, int(_MOST_OVERRUN * turn_seconds / seconds_per_batch))
    return min(affordable, samples_per_turn(seconds_per_batch, turn_seconds))
