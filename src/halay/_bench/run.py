"""One run of the benchmark, from its plan to its results."""

import contextlib
import platform
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from halay._bench.allreduce import compare_with_first, measure_allreduce
from halay._bench.collectives import (
    EXCHANGES,
    SHARE_OF_A_TURN,
    cases,
    compare_collectives,
    measure_collective,
    measure_exchange,
)
from halay._bench.contest import Contest, open_contest
from halay._bench.contestants import (
    TRAINING_PARTS,
    Absence,
    Role,
    lack_of,
    line_up,
    line_up_back_ends,
    line_up_for_recovery,
    line_up_on_hosts,
)
from halay._bench.dtypes import measure_dtypes
from halay._bench.hosts import NoHosts, Prefix, two_hosts
from halay._bench.job import JobFailure
from halay._bench.link import compare_steps, link_shares
from halay._bench.plain import measure_plain
from halay._bench.plan import Plan, expected_seconds
from halay._bench.progress import Progress
from halay._bench.recovery import measure_recovery
from halay._bench.remote import line_up_remotely
from halay._bench.results import BackEnds, BetweenHosts, Machine, Measurements, Results
from halay._bench.scale import growths, measure_growth
from halay._bench.sizes import format_size
from halay._bench.startup import measure_startup
from halay._bench.training import STYLES, WRAPPERS, measure_training
from halay._config import usable_cores


def run(plan: Plan) -> Results:
    if plan.hosts:
        present, absent = line_up_remotely(plan.hosts, plan.parts, plan.peers)
    else:
        present, absent = line_up(plan.ranks, plan.parts, plan.peers, plan.horovod)
    results = Results(plan=plan, machine=_describe_machine(), contestants=present, absent=absent)
    expected = expected_seconds(plan, present, results.machine.cores)
    progress = Progress(expected, plan.repeats)
    link = f" on a link of {plan.link_megabits:,} Mbit/s" if plan.hosts else ""
    progress.say(f"Measuring {', '.join(plan.parts)}. That will take {_roughly(sum(expected.values()))}{link}.")
    try:
        _Run(results, progress).measure()
    finally:
        progress.clear()
    results.list_losses()
    return results


class _Run:
    def __init__(self, results: Results, progress: Progress) -> None:
        self._results, self._plan, self._progress = results, results.plan, progress
        self._turns = self._plan.repeats, self._plan.turn_seconds

    def measure(self) -> None:
        if self._results.contestants:
            self._main_contest()
        others = {
            "startup": self._startup,
            "scale": self._scale,
            "torch-distributed": self._back_ends,
            "hosts": self._two_hosts,
            "recovery": self._recoveries,
            "auto": self._plain_script,
        }
        for part, measure in others.items():
            if part in self._plan.parts:
                measure()

    def _main_contest(self) -> None:
        results, plan, stage = self._results, self._plan, self._progress.stage
        whole, short = (plan.shares_of_sizes(length) for length in (1, SHARE_OF_A_TURN))
        entered = {part for contestant in results.contestants for part in contestant.parts}
        with self._contest(results, plan.ranks, "") as contest:
            for size in plan.sizes if "allreduce" in entered else ():
                on_repeat = stage("allreduce", whole[size], f"allreduce of {format_size(size)}")
                results.allreduce += measure_allreduce(contest, size, *self._turns, on_repeat)
            calls = [(name, size) for name in EXCHANGES for size in plan.sizes if "collectives" in entered]
            for name, size in calls:
                on_repeat = stage("collectives", short[size] / len(EXCHANGES), f"{name} of {format_size(size)}")
                results.collectives += measure_exchange(contest, name, size, *self._turns, on_repeat)
            for size in plan.sizes if "dtypes" in entered else ():
                on_repeat = stage("dtypes", short[size], f"{format_size(size)} of each dtype")
                results.dtypes += measure_dtypes(contest, size, *self._turns, on_repeat)
            for part in TRAINING_PARTS:
                for model in (models := plan.models_for(part) if part in entered else []):
                    on_repeat = stage(part, 1 / len(models), f"training the {model} model {STYLES[part]}")
                    results.training += measure_training(contest, part, model, *self._turns, on_repeat)
                if part in entered and not models:
                    results.absent.append(Absence(part, "the transformer is PyTorch's. Choose other --models."))

    def _startup(self) -> None:
        results, plan = self._results, self._plan
        for framework in plan.frameworks:
            on_repeat = self._progress.stage("startup", 1 / len(plan.frameworks), f"start-up with {framework}")
            if absent := lack_of(framework, f"start-up with {framework}"):
                results.absent += absent
                continue
            try:
                results.startup += measure_startup(framework, plan.ranks, plan.repeats, plan.timeout, on_repeat)
            except JobFailure as failure:
                results.failures[f"start-up with {framework}"] = str(failure)

    def _scale(self) -> None:
        results, plan = self._results, self._plan
        for growth in (every := growths(plan.ranks)):
            title = f"{growth.title}, from {growth.usual.label} to {growth.large.label}"
            on_repeat = self._progress.stage("scale", 1 / len(every), title)
            if absent := lack_of(growth.framework, title):
                results.absent += absent
                continue
            try:
                results.scale.append(measure_growth(growth, *self._turns, plan.timeout, on_repeat))
            except JobFailure as failure:
                results.failures[title] = str(failure)

    def _back_ends(self) -> None:
        plan, stage = self._plan, self._progress.stage
        present, absent = line_up_back_ends(plan.ranks, plan.peers)
        self._results.absent += absent
        if not present:
            return
        self._results.torch_distributed = part = BackEnds(contestants=present)
        calls, trainings = cases(plan.sizes), [(style, model) for style in WRAPPERS for model in plan.models]
        stages = len(calls) + len(trainings)
        with self._contest(part, plan.ranks, ", for torch.distributed") as contest:
            for call, size in calls:
                on_repeat = stage("torch-distributed", 1 / stages, f"{call} of {format_size(size)}" if size else call)
                part.collectives += measure_collective(contest, call, size, *self._turns, on_repeat)
            for style, model in trainings:
                on_repeat = stage("torch-distributed", 1 / stages, f"training the {model} model {WRAPPERS[style]}")
                part.training += measure_training(contest, style, model, *self._turns, on_repeat)
        part.fsdp2_step_ratios = compare_steps([row for row in part.training if row.part == "fsdp2"])

    def _two_hosts(self) -> None:
        plan, stage = self._plan, self._progress.stage
        stages = len(plan.link_sizes) + len(plan.models)
        with contextlib.ExitStack() as stack:
            try:
                hosts = stack.enter_context(two_hosts(plan.link_megabits))
                part = BetweenHosts(contestants=line_up_on_hosts(hosts, plan.ranks, plan.peers))
            except NoHosts as reason:
                self._results.absent.append(Absence("hosts", str(reason)))
                return
            contest = stack.enter_context(self._contest(part, len(hosts) * plan.ranks, ", on two hosts"))
            for size in plan.link_sizes:
                on_repeat = stage("hosts", 1 / stages, f"allreduce of {format_size(size)} on two hosts")
                part.allreduce += measure_allreduce(contest, size, *self._turns, on_repeat)
            for model in plan.models:
                on_repeat = stage("hosts", 1 / stages, f"training the {model} model on two hosts")
                part.training += measure_training(contest, "training", model, *self._turns, on_repeat)
        part.link_shares = link_shares(part.allreduce, plan.link_megabits)
        part.step_ratios = compare_steps(part.training)
        self._results.hosts = part

    def _recoveries(self) -> None:
        results, plan = self._results, self._plan
        results.recovery_versions, absent = line_up_for_recovery(plan.peers)
        results.absent += absent
        if not (names := list(results.recovery_versions)):
            return

        def measure(where: str, hosts: Sequence[Prefix], ranks: int) -> None:
            on_repeat = self._progress.stage("recovery", 1 / 2, f"recovery of {', '.join(names)} on {where}")
            rows, failures = measure_recovery(names, hosts, ranks, plan.repeats, plan.timeout, on_repeat)
            results.recovery += rows
            results.failures |= {f"{name} in recovery on {where}": reason for name, reason in failures.items()}

        with contextlib.ExitStack() as stack:
            try:
                hosts = stack.enter_context(two_hosts(plan.link_megabits))
            except NoHosts as reason:
                results.absent.append(Absence("recovery", f"on two hosts: {reason}"))
                hosts = [()]
            # In our host, torchrun's look-ups of names cannot wait for a server. The extra rank is the one to die.
            measure("one host", hosts[:1], plan.ranks + 1)
            if len(hosts) > 1:
                measure("two hosts", hosts, len(hosts) * plan.ranks)

    def _plain_script(self) -> None:
        results, plan = self._results, self._plan
        if absent := lack_of("torch", "auto"):
            results.absent += absent
            return
        on_repeat = self._progress.stage("auto", 1, "a plain script, by itself and with --auto")
        try:
            results.auto = measure_plain(plan.ranks, *self._turns, plan.timeout, on_repeat)
        except JobFailure as failure:
            results.failures["the plain script"] = str(failure)

    @contextlib.contextmanager
    def _contest(self, into: Measurements, ranks: int, where: str) -> Iterator[Contest]:
        self._progress.say(f"Starting {ranks} ranks each of {', '.join(each.name for each in into.contestants)}{where}")
        with open_contest(into.contestants, ranks, self._plan.timeout) as contest:
            yield contest
        into.failures = failures = contest.failures
        self._results.absent += [Absence(name, reason) for (name, _), reason in contest.withdrawals.items()]
        # The speed of a contestant that failed or was wrong, at any size, means nothing.
        into.allreduce = [row for row in into.allreduce if row.contestant not in failures]
        into.collectives = [row for row in into.collectives if row.contestant not in failures]
        into.dtypes = [row for row in into.dtypes if row.contestant not in failures]
        into.training = [row for row in into.training if row.contestant not in failures]
        into.allreduce_ratios = compare_with_first(into.allreduce)
        ours = [each.name for each in into.contestants if each.role is Role.HALAY and each.name not in failures]
        into.collective_ratios = compare_collectives(into.collectives, ours[0]) if ours else []


def _roughly(seconds: float) -> str:
    return (
        "under a minute" if seconds < 45 else "about a minute" if seconds < 90 else f"about {seconds / 60:.0f} minutes"
    )


def _describe_machine() -> Machine:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return Machine(
        processor=model[1] if model else platform.machine(),
        cores=usable_cores(),
        system=f"{platform.system()} {platform.release()}",
        python=platform.python_version(),
    )
