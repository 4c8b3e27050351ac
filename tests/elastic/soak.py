"""Kills the workers of an elastic job at random moments, and checks every step and what the processes hold.

    python -m tests.elastic.soak --seed 1 --events 500
    python -m tests.elastic.soak --seed 1 --events 100 --hosts 3 --framework torch

An event is a signal or a join, and the launcher replaces every worker that goes. The seed fixes the choice of victims,
phases and signals, but not the scheduler. With --hosts it needs root, for the hosts of tests/rig.
"""

import argparse
import contextlib
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from tests.elastic.soak_cell import Cell
from tests.elastic.soak_checks import Replay, SoakFailure, Usage
from tests.elastic.soak_worker import SABOTAGES
from tests.launch import jobs
from tests.rig.cluster import Cluster

_ROOT = Path(__file__).parents[2]
# The oldest worker is rank 0. So for this share of the events anybody may die, and then the oldest is spared.
_FREE_SHARE = 0.35
_TRAINING_PHASES = ("compute", "small", "large", "large", "commit")
_SHOWN_LINES = 40


class Member:
    def __init__(self, number, process, cell):
        self.number, self.process, self.cell = number, process, cell
        self.rank = None  # Once it has finished a step, and so holds the state.
        self.signal = self.memory = None

    @property
    def is_alive(self):
        return self.process is not None and bool(jobs.living([self.process]))


class Soak:
    def __init__(self, folder, options, cluster):
        self._folder, self._options, self._cluster = folder, options, cluster
        self._random = random.Random(options.seed)
        self._size = max(5, options.hosts + 2)
        self._members = {}
        self._spared = None
        self._last_step = {"generation": 0, "size": 0}
        self._failed_generations = {}
        self._unread = b""
        self._ends = 0
        self.replay, self.usage = Replay(is_padded=options.framework == "torch"), Usage()
        self.counts, self.deaths = Counter(), Counter()

    @property
    def events(self):
        return self.counts["SIGKILL"] + self.counts["SIGTERM"] + self.counts["joins"]

    def run(self):
        (self._folder / "log").touch()
        with (
            (self._folder / "log").open("rb", buffering=0) as self._log,
            (self._folder / "output").open("wb") as output,
            jobs.started(*self._command(), stdout=output, stderr=subprocess.STDOUT, **self._launcher()) as self._job,
            contextlib.ExitStack() as ending,
        ):
            ending.callback(self._end_workers)
            self._wait_until_whole()
            self.counts.clear()
            while self.events < self._options.events or not self.usage.has_enough:
                self._strike()
                if self._random.random() < 0.4 or len(self._holders()) < 3 or self._options.events < 100:
                    self._wait_until_whole()
                    self._sample()
            self._wait_until_whole()
            self._finish()
        self.usage.check()
        if len(self._failed_generations) > self.counts["SIGKILL"]:
            raise SoakFailure(f"steps were lost more often than workers were killed: {self._failed_generations}")

    def _end_workers(self):
        """After a failed check they would go on writing into the folder that is being removed."""
        self._job.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._job.wait(self._options.patience)

    def _command(self):
        options = self._options
        hosts = self._cluster.hosts[: options.hosts] if self._cluster else ["localhost"]
        slots = ",".join(f"{host}:{len(range(n, self._size, len(hosts)))}" for n, host in enumerate(hosts))
        flags = f"-np {self._size} --min-np 2 -H {slots} --blacklist-cooldown-range 0 0 --checkpoint-seconds 0.5"
        worker = [sys.executable, "-m", "tests.elastic.soak_worker", self._folder, str(options.seed), options.framework]
        return [*flags.split(), "--checkpoint-dir", self._folder / "saved", *worker, *filter(None, [options.sabotage])]

    def _launcher(self):
        return {"launcher": [*(self._cluster.prefix() if self._cluster else []), *jobs.HALAY_RUN], "cwd": _ROOT}

    def _strike(self):
        """One or two signals. Each leaves at least one holder of the state."""
        choose, holders = self._random.choice, self._holders()
        if self._spared is None and self.events >= _FREE_SHARE * self._options.events:
            self._spared = holders[0]
        victims = [member for member in holders if member is not self._spared]
        self._random.shuffle(victims)
        if self._spared is None and self._random.random() < 0.5:
            victims.sort(key=lambda member: member.rank != 0)
        plan = choose(["kill"] * 5 + ["term"] * 2 + ["recovery", "sync"] * 2 + ["pair", "newcomer"])
        if len(holders) > 2 and plan in ("recovery", "sync"):
            self._doom(victims[1], plan, signal.SIGKILL)
        elif len(holders) > 2 and plan == "pair":
            self._doom(victims[1], choose(_TRAINING_PHASES), choose([signal.SIGKILL, signal.SIGTERM]))
        known = set(self._members)
        self._doom(victims[0], choose(_TRAINING_PHASES), signal.SIGTERM if plan == "term" else signal.SIGKILL)
        if plan == "newcomer":
            self._wait_for(lambda: set(self._members) - known, "a newcomer")
            newcomer = self._members[min(set(self._members) - known)]
            if newcomer.cell.phase == "start":
                self._doom(newcomer, choose(["recovery", "sync"]), signal.SIGKILL)
        self._wait_for(lambda: not any(member.signal for member in self._members.values()), "the victims to go")
        self._wait_for_steps()

    def _doom(self, member, phase, number):
        member.signal = number
        member.cell.doom(phase, number, self._random.random())

    def _holders(self):
        return [member for _, member in sorted(self._members.items()) if member.rank is not None]

    def _wait_until_whole(self):
        self._wait_for(lambda: len(self._holders()) == self._last_step["size"] == self._size, "the job to be whole")
        self._wait_for_steps()

    def _wait_for_steps(self):
        self._read()
        goal = self._ends + self._size * self._random.randint(2, 6)
        self._wait_for(lambda: self._ends >= goal, "training to go on")

    def _wait_for(self, condition, what):
        deadline = time.monotonic() + self._options.patience
        while True:
            has_ended = self._job.poll() is not None
            self._read()
            self._bury()
            if condition():
                return
            if has_ended:
                raise SoakFailure(f"the job exited with {self._job.returncode} while the soak waited for {what}")
            if time.monotonic() > deadline:
                phases = {number: member.cell.phase for number, member in self._members.items()}
                raise SoakFailure(f"a hang: waited {self._options.patience:g} s for {what}. The workers: {phases}")
            time.sleep(0.01)

    def _read(self):
        *lines, self._unread = (self._unread + self._log.readall()).split(b"\n")
        for record in map(json.loads, lines):
            kind, number = record["kind"], record["worker"]
            if kind == "hello":
                self._members[number] = Member(number, self._process(record["pid"]), Cell(self._folder, number))
            elif kind == "memory":
                if member := self._members.get(number):
                    member.memory = record["bytes"]
            elif kind == "error":
                self._failed_generations.setdefault(record["generation"], record["text"])
            elif kind == "begin":
                self.replay.begin(record)
            else:
                self.replay.end(record)
                self._last_step = record
                self._ends += 1
                if member := self._members.get(number):
                    self.counts["joins"] += member.rank is None
                    member.rank = record["rank"]

    def _process(self, pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return self._cluster.process(pid) if self._cluster else psutil.Process(pid)

    def _bury(self):
        for member in [member for member in self._members.values() if not member.is_alive]:
            del self._members[member.number]
            if member.signal is not None:
                self.counts[member.signal.name] += 1
                self.counts["of rank 0"] += member.rank == 0
                if member.signal == signal.SIGKILL:
                    self.deaths[member.cell.phase] += 1
            elif not (self._folder / "stop").exists():
                raise SoakFailure(f"worker {member.number} has gone by itself, in the phase {member.cell.phase}")
            member.cell.close()

    def _sample(self):
        if self._spared is None:
            return
        agent = self._spared.process.parent()
        on_login = self._cluster.processes() if self._cluster else agent.parents()
        # The launcher's child is the switchboard.
        launcher = next(each for each in on_login if each.cmdline()[: len(jobs.HALAY_RUN)] == jobs.HALAY_RUN)
        (switchboard,) = launcher.children()
        self.usage.sample("survivor", self._spared.process, self._spared.memory)
        for name, process in {"agent": agent, "switchboard": switchboard, "launcher": launcher}.items():
            self.usage.sample(name, process)

    def _finish(self):
        (self._folder / "stop").touch()
        self._wait_for(lambda: self._job.poll() is not None and not self._members, "the job to end")
        if self._job.returncode:
            raise SoakFailure(f"the job exited with {self._job.returncode}")

    def report(self):
        counts, replay = self.counts, self.replay
        lines = [
            f"{self.events} events: {counts['SIGKILL']} SIGKILL, {counts['SIGTERM']} SIGTERM, {counts['joins']} joins. "
            f"Rank 0 went {counts['of rank 0']} times.",
            "Killed in: " + ", ".join(f"{phase} {count}" for phase, count in self.deaths.most_common()),
            f"{replay.steps} steps in {replay.epochs} epochs and {self._last_step['generation']} generations equal "
            f"the replay. {replay.redone} steps were redone.",
        ]
        for (name, kind), ends in self.usage.medians().items():
            early, late = (f"{amount / 2**20:.1f} MiB" if kind == "memory" else amount for amount in ends)
            lines.append(f"{name} {kind}: {early} -> {late}")
        return "\n".join(lines)


def soak(arguments, cluster=None):
    """Returns the finished `Soak`, or raises `SoakFailure`."""
    options = _parser().parse_args(arguments)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="halay-soak-")))
        if options.hosts > 1 and cluster is None:
            cluster = stack.enter_context(Cluster(options.hosts))
        run = Soak(folder, options, cluster)
        try:
            run.run()
        except SoakFailure as failure:
            output = (folder / "output").read_text(errors="replace").splitlines()[-_SHOWN_LINES:]
            failure.add_note("\n".join([f"After {run.events} events. The job's last output:", *output]))
            raise
        return run


def _parser():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--events", type=int, default=500, help="signals and joins (default: %(default)s)")
    parser.add_argument("--hosts", type=int, default=1)
    parser.add_argument("--framework", choices=("numpy", "torch"), default="numpy")
    parser.add_argument("--patience", type=float, default=60, help="seconds until a wait counts as a hang")
    parser.add_argument("--sabotage", choices=SABOTAGES, help="a fault in the NumPy workers, which a check must find")
    return parser


if __name__ == "__main__":
    began = time.monotonic()
    print(soak(sys.argv[1:]).report(), f"Passed in {time.monotonic() - began:.0f} s.", sep="\n")
