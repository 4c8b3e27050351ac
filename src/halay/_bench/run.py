"""One run of the benchmark, from its plan to its results."""

import contextlib
import os
import platform
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from halay._bench.allreduce import AllreduceRatio, AllreduceResult, compare_with_first, measure_allreduce
from halay._bench.collectives import CollectiveRatio, CollectiveResult, cases, compare_collectives, measure_collective
from halay._bench.contest import open_contest
from halay._bench.contestants import (
    HALAY_BACK_END,
    TRAINING_PARTS,
    Absence,
    Contestant,
    lack_of_torch,
    line_up,
    line_up_back_ends,
    line_up_for_recovery,
    line_up_on_hosts,
)
from halay._bench.hosts import NoHosts, Prefix, two_hosts
from halay._bench.job import JobFailure
from halay._bench.link import LinkShare, StepRatio, compare_steps, link_shares
from halay._bench.plain import PlainResult, measure_plain
from halay._bench.recovery import RecoveryResult, measure_recovery
from halay._bench.sizes import format_size
from halay._bench.training import STYLES, WRAPPERS, TrainingResult, measure_training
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
    link_sizes: list[int]
    link_megabits: int


@dataclass(frozen=True)
class Machine:
    processor: str
    cores: int
    system: str
    python: str


@dataclass(kw_only=True)
class Measurements:
    """Those of one contest."""

    contestants: list[Contestant]
    absent: list[Absence] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    allreduce: list[AllreduceResult] = field(default_factory=list)
    allreduce_ratios: list[AllreduceRatio] = field(default_factory=list)
    training: list[TrainingResult] = field(default_factory=list)


@dataclass(kw_only=True)
class BetweenHosts(Measurements):
    link_shares: list[LinkShare] = field(default_factory=list)
    step_ratios: list[StepRatio] = field(default_factory=list)


@dataclass(kw_only=True)
class BackEnds:
    """Those of the part `torch-distributed`."""

    contestants: list[Contestant]
    failures: dict[str, str] = field(default_factory=dict)
    collectives: list[CollectiveResult] = field(default_factory=list)
    collective_ratios: list[CollectiveRatio] = field(default_factory=list)
    training: list[TrainingResult] = field(default_factory=list)
    fsdp2_step_ratios: list[StepRatio] = field(default_factory=list)


@dataclass(kw_only=True)
class Results(Measurements):
    plan: Plan
    machine: Machine
    torch_distributed: BackEnds | None = None
    hosts: BetweenHosts | None = None
    recovery: list[RecoveryResult] = field(default_factory=list)
    recovery_versions: dict[str, str] = field(default_factory=dict)
    auto: list[PlainResult] = field(default_factory=list)

    def all_failures(self) -> dict[str, str]:
        failures = dict(self.failures)
        for where, part in (("in torch.distributed", self.torch_distributed), ("on two hosts", self.hosts)):
            if part is not None:
                failures |= {f"{name} {where}": reason for name, reason in part.failures.items()}
        return failures


def run(plan: Plan) -> Results:
    present, absent = line_up(plan.ranks, plan.parts, plan.peers)
    results = Results(plan=plan, machine=_describe_machine(), contestants=present, absent=absent)
    if present:
        _measure(results, plan, plan.ranks, plan.sizes if "allreduce" in plan.parts else [])
    if "torch-distributed" in plan.parts:
        _measure_back_ends(results, plan)
    if "hosts" in plan.parts:
        try:
            results.hosts = _measure_between_hosts(plan)
        except NoHosts as reason:
            results.absent.append(Absence("hosts", str(reason)))
    if "recovery" in plan.parts:
        _measure_recoveries(results, plan)
    if "auto" in plan.parts:
        _measure_plain_script(results, plan)
    return results


def _measure_plain_script(results: Results, plan: Plan) -> None:
    if absent := lack_of_torch("auto"):
        results.absent += absent
        return
    on_repeat = _Progress(1, plan.repeats).next_stage("a plain script, by itself and with --auto")
    try:
        results.auto = measure_plain(plan.ranks, plan.repeats, plan.turn_seconds, plan.timeout, on_repeat)
    except JobFailure as failure:
        results.failures["the plain script"] = str(failure)


def _measure_back_ends(results: Results, plan: Plan) -> None:
    present, absent = line_up_back_ends(plan.ranks, plan.peers)
    results.absent += absent
    if not present:
        return
    results.torch_distributed = part = BackEnds(contestants=present)
    _announce(present, plan.ranks, ", for torch.distributed")
    calls, trainings = cases(plan.sizes), [(style, model) for style in WRAPPERS for model in plan.models]
    progress = _Progress(len(calls) + len(trainings), plan.repeats)
    with open_contest(present, plan.ranks, plan.timeout) as contest:
        for call, size in calls:
            on_repeat = progress.next_stage(f"{call} of {format_size(size)}" if size else call)
            part.collectives += measure_collective(contest, call, size, plan.repeats, plan.turn_seconds, on_repeat)
        for style, model in trainings:
            on_repeat = progress.next_stage(f"training the {model} model {WRAPPERS[style]}")
            part.training += measure_training(contest, style, model, plan.repeats, plan.turn_seconds, on_repeat)
    part.failures = contest.failures
    results.absent += [Absence(name, reason) for (name, _), reason in contest.withdrawals.items()]
    part.collectives = [row for row in part.collectives if row.contestant not in contest.failures]
    part.collective_ratios = compare_collectives(part.collectives, HALAY_BACK_END)
    part.training = [row for row in part.training if row.contestant not in contest.failures]
    part.fsdp2_step_ratios = compare_steps([row for row in part.training if row.part == "fsdp2"])


def _measure_recoveries(results: Results, plan: Plan) -> None:
    results.recovery_versions, absent = line_up_for_recovery(plan.peers)
    results.absent += absent
    if not (names := list(results.recovery_versions)):
        return
    progress = _Progress(2, plan.repeats)

    def measure(where: str, hosts: Sequence[Prefix], ranks: int) -> None:
        on_repeat = progress.next_stage(f"recovery of {', '.join(names)} on {where}")
        rows, failures = measure_recovery(names, hosts, ranks, plan.repeats, plan.timeout, on_repeat)
        results.recovery += rows
        results.failures |= {f"{name} in recovery on {where}": reason for name, reason in failures.items()}

    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(two_hosts(plan.link_megabits))
        except NoHosts as reason:
            results.absent.append(Absence("recovery", f"on two hosts: {reason}"))
            hosts = [()]
        # In a host of ours, torchrun's look-ups of names cannot wait for a server. The extra rank is the one to die.
        measure("one host", hosts[:1], plan.ranks + 1)
        if len(hosts) > 1:
            measure("two hosts", hosts, len(hosts) * plan.ranks)


def _measure_between_hosts(plan: Plan) -> BetweenHosts:
    with two_hosts(plan.link_megabits) as hosts:
        results = BetweenHosts(contestants=line_up_on_hosts(hosts, plan.ranks, plan.peers))
        _measure(results, plan, len(hosts) * plan.ranks, plan.link_sizes, where=", on two hosts")
    results.link_shares = link_shares(results.allreduce, plan.link_megabits)
    results.step_ratios = compare_steps(results.training)
    return results


def _measure(results: Measurements, plan: Plan, ranks: int, sizes: Sequence[int], where: str = "") -> None:
    _announce(results.contestants, ranks, where)
    entered = {part for contestant in results.contestants for part in contestant.parts}
    trainings = [(part, model) for part in TRAINING_PARTS if part in entered for model in plan.models]
    progress = _Progress(len(sizes) + len(trainings), plan.repeats)
    with open_contest(results.contestants, ranks, plan.timeout) as contest:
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


def _announce(contestants: Sequence[Contestant], ranks: int, where: str) -> None:
    names = ", ".join(contestant.name for contestant in contestants)
    print(f"Starting {ranks} ranks each of {names}{where}", file=sys.stderr)


def memory_needed(plan: Plan) -> int:
    """An upper bound in bytes. One contestant holds buffers at a time, and a peer may make two copies."""
    on_one_host = max(plan.sizes) if "allreduce" in plan.parts else 0
    on_two_hosts = 2 * max(plan.link_sizes) if "hosts" in plan.parts else 0
    # Here both contestants keep an input and an output between their turns.
    in_torch_distributed = 6 * max(plan.sizes) if "torch-distributed" in plan.parts else 0
    return plan.ranks * max(3 * on_one_host, 3 * on_two_hosts, in_torch_distributed)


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
