"""What the measurements between two hosts come to."""

from collections.abc import Sequence
from dataclasses import dataclass

from halay._bench.allreduce import AllreduceResult
from halay._bench.contestants import TCP
from halay._bench.figures import Figure, ratio
from halay._bench.training import TrainingResult


@dataclass(frozen=True)
class LinkShare:
    """Between two hosts, an allreduce must send at least its own size in each direction."""

    contestant: str
    size: int
    of_limit: Figure  # plain TCP's time to do so, divided by the contestant's
    of_nominal_rate: Figure


@dataclass(frozen=True)
class StepRatio:
    contestant: str
    model: str
    compared_with: str
    ratio: Figure  # the contestant's step time divided by that of `compared_with`


def link_shares(results: Sequence[AllreduceResult], megabits: int) -> list[LinkShare]:
    limits = {row.size: row.seconds.repeats for row in results if row.contestant == TCP}
    return [
        LinkShare(
            row.contestant,
            row.size,
            ratio(limits[row.size], row.seconds.repeats),
            Figure.of([8 * row.size / seconds / (megabits * 1e6) for seconds in row.seconds.repeats]),
        )
        for row in results
        if row.size in limits
    ]


def compare_steps(results: Sequence[TrainingResult]) -> list[StepRatio]:
    first = {row.model: row for row in results if row.contestant == results[0].contestant}
    return [
        StepRatio(
            row.contestant,
            row.model,
            base.contestant,
            ratio(row.seconds_together.repeats, base.seconds_together.repeats),
        )
        for row in results
        if row is not (base := first[row.model])
    ]
