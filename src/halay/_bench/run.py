"""One run of the benchmark, from its plan to its results."""

import os
import platform
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from halay._bench.allreduce import AllreduceRatio, AllreduceResult, compare_with_first, measure_allreduce
from halay._bench.contest import open_contest
from halay._bench.contestants import TRAINING_PARTS, Absence, Contestant, line_up
from halay._bench.sizes import format_size
from halay._bench.training import STYLES, TrainingResult, measure_training
from halay._config import usable_cores


@dataclass(frozen=True)
class Plan:
    ranks: int
    parts: list[str]
    peers: list[str]
    sizes: list[int]
    models: list[str]
    repeats: int
    turn_seconds: float
    timeout: float


@dataclass(frozen=True)
class Machine:
    processor: str
    cores: int
    system: str
    python: str


@dataclass
class Results:
    plan: Plan
    machine: Machine
    contestants: list[Contestant]
    absent: list[Absence]
    failures: dict[str, str] = field(default_factory=dict)
    allreduce: list[AllreduceResult] = field(default_factory=list)
    allreduce_ratios: list[AllreduceRatio] = field(default_factory=list)
    training: list[TrainingResult] = field(default_factory=list)


def run(plan: Plan) -> Results:
    results = Results(plan, _describe_machine(), *line_up(plan.ranks, plan.parts, plan.peers))
    if not results.contestants:
        return results
    names = ", ".join(contestant.name for contestant in results.contestants)
    print(f"Starting {plan.ranks} ranks each of {names}", file=sys.stderr)
    sizes = plan.sizes if "allreduce" in plan.parts else []
    entered = {part for contestant in results.contestants for part in contestant.parts}
    trainings = [(part, model) for part in TRAINING_PARTS if part in entered for model in plan.models]
    progress = _Progress(len(sizes) + len(trainings), plan.repeats)
    with open_contest(results.contestants, plan.ranks, plan.timeout) as contest:
        for size in sizes:
            on_repeat = progress.next_stage(f"allreduce of {format_size(size)}")
            results.allreduce += measure_allreduce(contest, size, plan.repeats, plan.turn_seconds, on_repeat)
        for part, model in trainings:
            on_repeat = progress.next_stage(f"training the {model} model {STYLES[part]}")
            results.training += measure_training(contest, part, model, plan.repeats, plan.turn_seconds, on_repeat)
    results.failures = contest.failures
    results.absent += [Absence(name, reason) for (name, _), reason in contest.withdrawals.items()]
    # The speed of a contestant that failed or was wrong, at any size, means nothing.
    results.allreduce = [row for row in results.allreduce if row.contestant not in contest.failures]
    results.allreduce_ratios = compare_with_first(results.allreduce)
    results.training = [row for row in results.training if row.contestant not in contest.failures]
    return results


def memory_needed(plan: Plan) -> int:
    """An upper bound in bytes. One contestant holds buffers at a time, and a peer may make two copies."""
    return 3 * plan.ranks * max(plan.sizes) if "allreduce" in plan.parts else 0


def memory_installed() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class _Progress:
    """A line for each stage. On a terminal that line also counts the repeats."""

    def __init__(self, stages: int, repeats: int) -> None:
        self._stage = 0
        self._stages = stages
        self._repeats = repeats

    def next_stage(self, title: str) -> Callable[[int], None]:
        self._stage += 1
        line = f"[{self._stage}/{self._stages}] {title}"
        print(line, file=sys.stderr)

        def on_repeat(repeat: int) -> None:
            if sys.stderr.isatty():
                print(f"\x1b[A{line}, repeat {repeat + 1} of {self._repeats}", file=sys.stderr)

        return on_repeat


def _describe_machine() -> Machine:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return Machine(
        processor=model[1] if model else platform.machine(),
        cores=usable_cores(),
        system=f"{platform.system()} {platform.release()}",
        python=platform.python_version(),
    )
