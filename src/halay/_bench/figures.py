"""The arithmetic of the benchmark: how long a turn is, and what its timings come to."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

# Reading the clock costs as much as a small call, so calls are timed in batches of about this length.
_BATCH_SECONDS = 1e-3
_FEWEST_SAMPLES = 3


@dataclass(frozen=True)
class Figure:
    """One value for each repeat, and their median."""

    median: float
    repeats: tuple[float, ...]

    @classmethod
    def of(cls, repeats: Sequence[float]) -> "Figure":
        return cls(statistics.median(repeats), tuple(repeats))


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Figure:
    """Divides repeat by repeat, so that a slow spell of the machine cancels out."""
    return Figure.of([above / below for above, below in zip(numerators, denominators, strict=True)])


def difference(minuends: Sequence[float], subtrahends: Sequence[float]) -> Figure:
    return Figure.of([first - second for first, second in zip(minuends, subtrahends, strict=True)])


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """It holds the true median 19 times in 20, whatever the distribution. Up to 8 values, it is their range."""
    ordered, count = sorted(values), len(values)
    # Each value lies below the median as a coin falls heads.
    chances = itertools.accumulate(math.comb(count, below) / 2**count for below in range(count))
    left_out = max(0, sum(chance <= 0.025 for chance in chances) - 1)
    return ordered[left_out], ordered[-1 - left_out]


def calls_per_batch(seconds_per_call: float) -> int:
    return math.ceil(_BATCH_SECONDS / seconds_per_call)


def samples_per_turn(seconds_per_sample: float, turn_seconds: float) -> int:
    return max(_FEWEST_SAMPLES, round(turn_seconds / seconds_per_sample))


def slowest_rank_median(samples_by_rank: Sequence[Sequence[float]]) -> float:
    """A collective is over when its last rank is done."""
    slowest: list[float] = [max(sample) for sample in zip(*samples_by_rank, strict=True)]
    return statistics.median(slowest)
