"""One plain script, run on one thread, on several threads, and under `halay run --auto`."""

import json
import math
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from halay._bench.commands import run_to_end
from halay._bench.contest import rotated
from halay._bench.figures import Figure, ratio
from halay._bench.job import ONE_THREAD, JobFailure

_ONE_CORE = "plain, 1 thread"
_STEPS_PER_TURN_SECOND = 500
# Later losses drift apart, as they do between two thread counts.
_COMPARED_STEPS = 5


@dataclass(frozen=True)
class PlainResult:
    contestant: str
    steps: int
    training_seconds: Figure
    command_seconds: Figure
    # Over the plain script on one thread.
    training_speedup: Figure
    command_speedup: Figure


class Run(NamedTuple):
    training_seconds: float
    command_seconds: float
    losses: list[float]


def measure_plain(
    ranks: int, repeats: int, turn_seconds: float, timeout: float, on_repeat: Callable[[int], None]
) -> list[PlainResult]:
    steps = max(_COMPARED_STEPS, round(turn_seconds * _STEPS_PER_TURN_SECOND))
    script = [sys.executable, "-P", str(Path(__file__).with_name("rank") / "plain_script.py"), str(steps)]
    launcher = [sys.executable, "-m", "halay", "run", "--auto", "-np", str(ranks)]
    ways = {
        _ONE_CORE: (script, 1),
        f"plain, {ranks} threads": (script, ranks),
        f"--auto, {ranks} ranks": ([*launcher, *script], 1),
    }
    runs: dict[str, list[Run]] = {name: [] for name in ways}
    for repeat in range(repeats):
        on_repeat(repeat)
        for name in rotated(list(ways), repeat):
            runs[name].append(_run(name, *ways[name], timeout))
        for name in ways:
            check_losses(name, runs[name][-1].losses, runs[_ONE_CORE][-1].losses)
    one_training, one_command, _ = zip(*runs[_ONE_CORE], strict=True)
    results = []
    for name in ways:
        training, command, _ = zip(*runs[name], strict=True)
        figures = Figure.of(training), Figure.of(command), ratio(one_training, training), ratio(one_command, command)
        results.append(PlainResult(name, steps, *figures))
    return results


def check_losses(name: str, losses: list[float], expected: list[float]) -> None:
    pairs = zip(losses[:_COMPARED_STEPS], expected, strict=False)
    if len(losses) != len(expected) or not all(math.isclose(*pair, rel_tol=1e-3) for pair in pairs):
        raise JobFailure(f"wrong result: the losses of {name} differ from those of {_ONE_CORE}")


def _run(name: str, command: list[str], threads: int, timeout: float) -> Run:
    environment = os.environ | dict.fromkeys(ONE_THREAD, str(threads)) | {"CUDA_VISIBLE_DEVICES": ""}
    began, ended, output = run_to_end(name, [command], environment, timeout)
    if not (report := re.search(r"halay-bench: (.*)", output)):  # A library may print too.
        raise JobFailure(f"wrong result: {name} did not reach its end")
    said = json.loads(report[1])
    return Run(said["seconds"], ended - began, said["losses"])
