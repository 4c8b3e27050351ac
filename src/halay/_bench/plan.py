"""What a run is to measure, and the time and memory that this will take."""

from collections.abc import Sequence
from dataclasses import dataclass

from halay._bench.collectives import EXCHANGES, SHARE_OF_A_TURN, cases
from halay._bench.contestants import Contestant
from halay._bench.dtypes import DTYPES
from halay._bench.remote import RemoteHosts
from halay._bench.scale import LARGEST
from halay._bench.training import KERAS_MODELS

# Rough figures of a small machine. They serve only to say how long a run will take.
_SECONDS_FOR_A_BYTE = 4e-9  # in a turn: a few calls, and the check
_CALLS_IN_A_TURN = 4
_SECONDS_TO_IMPORT = 2.0
_IMPORTS = {"torch": 1, "tensorflow": 2, "numpy": 0.1}


@dataclass(frozen=True)
class Plan:
    ranks: int
    parts: list[str]
    peers: list[str]
    sizes: list[int]
    models: list[str]
    frameworks: list[str]
    repeats: int
    turn_seconds: float
    timeout: float
    link_sizes: list[int]
    link_megabits: int
    horovod: str | None  # the Python of its environment
    hosts: RemoteHosts | None

    def models_for(self, part: str) -> list[str]:
        return [model for model in self.models if model in KERAS_MODELS or part not in ("tape", "fit")]

    def seconds_on_link(self, size: int) -> float:
        return _CALLS_IN_A_TURN * 8 * size / (self.link_megabits * 1e6)

    def seconds_of_a_turn(self, size: int, length: float) -> float:
        """`length` is the share of a whole turn that it is meant to take. A large size takes longer."""
        return max(self.turn_seconds * length, self.seconds_on_link(size) if self.hosts else size * _SECONDS_FOR_A_BYTE)

    def shares_of_sizes(self, length: float) -> dict[int, float]:
        seconds = {size: self.seconds_of_a_turn(size, length) for size in self.sizes}
        return {size: each / sum(seconds.values()) for size, each in seconds.items()}


def expected_seconds(plan: Plan, contestants: Sequence[Contestant], cores: int) -> dict[str, float]:
    """For each part of the plan."""
    crowding = 1.0 if plan.hosts else max(1.0, plan.ranks / cores)
    start = _SECONDS_TO_IMPORT * crowding

    def calls(share: float) -> float:
        return (plan.repeats + 1) * crowding * sum(plan.seconds_of_a_turn(size, share) for size in plan.sizes)

    def training(part: str, preparation: float = 0.5) -> float:
        return len(plan.models_for(part)) * (preparation * crowding + plan.repeats * 2.5 * plan.turn_seconds)

    for_each_contestant = {
        "allreduce": start / 2 + calls(1),
        "collectives": len(EXCHANGES) * calls(SHARE_OF_A_TURN),
        "dtypes": len(DTYPES) * calls(SHARE_OF_A_TURN),
        "training": start + training("training"),
        "tape": 2 * start + training("tape", 6),
        "fit": training("fit", 8),
    }
    seconds = {part: each * sum(part in one.parts for one in contestants) for part, each in for_each_contestant.items()}
    on_link = sum(max(plan.turn_seconds, plan.seconds_on_link(size)) for size in plan.link_sizes)
    seconds |= {
        "startup": (2 * plan.repeats + 1) * start * sum(_IMPORTS[framework] for framework in plan.frameworks),
        "scale": 12 * start + plan.repeats * (1 + 10 * plan.turn_seconds),
        "torch-distributed": 4 * start + 2 * len(cases([1])) * calls(SHARE_OF_A_TURN) + 5 * training("ddp"),
        "hosts": 8 * start + 3 * (plan.repeats + 1) * on_link + 5 * training("training"),
        "recovery": plan.repeats * 25 * start,
        "auto": plan.repeats * (6 * start + 600 * plan.turn_seconds),
    }
    return {part: seconds[part] for part in plan.parts}


def memory_needed(plan: Plan) -> int:
    """An upper bound in bytes, on one host."""
    largest = max(plan.sizes)
    for_each_rank = {
        # One contestant holds buffers at a time, and a peer may make two copies.
        "allreduce": 3 * largest,
        "dtypes": 3 * largest,
        "scale": LARGEST + LARGEST // 4,
        "hosts": 2 * 3 * max(plan.link_sizes),
        # Here all keep an input between their turns, and some an output.
        "collectives": 12 * largest,
        "torch-distributed": 6 * largest,
    }
    return plan.ranks * max(for_each_rank.get(part, 0) for part in plan.parts)
