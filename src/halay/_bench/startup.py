"""What `horovodrun`, `init()` and a first allreduce add to a framework's import."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from halay._bench.commands import run_to_end
from halay._bench.contest import rotated
from halay._bench.figures import Figure, difference, median_interval
from halay._bench.job import ONE_THREAD, JobFailure

FRAMEWORKS = ("torch", "tensorflow", "numpy")
_PHASES = ("launch", "import", "init and allreduce", "exit", "all but the import", "whole")


@dataclass(frozen=True)
class StartupResult:
    framework: str
    phase: str
    bare_seconds: Figure  # of as many processes as there are ranks, which only import the framework, all at once
    job_seconds: Figure
    added_seconds: Figure
    added_interval: tuple[float, float]


def measure_startup(
    framework: str, ranks: int, repeats: int, timeout: float, on_repeat: Callable[[int], None]
) -> list[StartupResult]:
    script = [sys.executable, "-P", str(Path(__file__).with_name("rank") / "startup_script.py"), framework]
    installed = Path(sys.executable).with_name("horovodrun")
    launcher = [str(installed)] if installed.exists() else [sys.executable, "-m", "halay", "run"]
    ways = {
        "the bare import": [[*script, "bare"]] * ranks,
        "horovodrun": [[*launcher, "-H", f"localhost:{ranks}", *script, "job"]],
    }
    environment = os.environ | ONE_THREAD | {"CUDA_VISIBLE_DEVICES": ""}

    def run(name: str) -> list[float]:
        began, ended, output = run_to_end(name, ways[name], environment, timeout)
        marks = [list(map(float, line.split())) for line in re.findall(r"halay-bench: (.*)", output)]
        if len(marks) != ranks:
            raise JobFailure(f"wrong result: {len(marks)} of {ranks} processes of {name} reached their end")
        return phases(began, marks, ended)

    run("horovodrun")  # not counted: it reads the files from the disk
    runs: dict[str, list[list[float]]] = {name: [] for name in ways}
    for repeat in range(repeats):
        on_repeat(repeat)
        for name in rotated(list(ways), repeat):
            runs[name].append(run(name))
    results = []
    for phase, bare, job in zip(_PHASES, *(zip(*each, strict=True) for each in runs.values()), strict=True):
        added = difference(job, bare)
        interval = median_interval(added.repeats)
        results.append(StartupResult(framework, phase, Figure.of(bare), Figure.of(job), added, interval))
    return results


def phases(began: float, marks_by_rank: Sequence[Sequence[float]], ended: float) -> list[float]:
    """The seconds of each. A phase is over when the last rank is through it."""
    started, imported, summed = map(max, zip(*marks_by_rank, strict=True))
    whole, importing = ended - began, imported - started
    return [started - began, importing, summed - imported, ended - summed, whole - importing, whole]
