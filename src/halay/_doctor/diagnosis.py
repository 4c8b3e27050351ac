"""Judges each host's facts, on their own and beside the other hosts'."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator

from halay._doctor.chart import Chart, Expectations, Problem
from halay._doctor.facts import Facts

# Somewhat less than what a sound link of 1 Gbit/s carries.
_SLOW_BITS_A_SECOND = 700e6
_SLOW_SHARE_OF_THE_BEST = 0.25


def diagnose(charts: list[Chart], expected: Expectations) -> None:
    """Add to the charts' problems."""
    everyone = [chart.facts for chart in charts if chart.facts]
    packages = usual_packages(charts)
    digest = expected.script_digest or _commonest(facts.script_digest for facts in everyone if facts.script_digest)
    any_has_gpus = any(facts.gpus for facts in everyone)
    for chart in charts:
        if facts := chart.facts:
            chart.problems += _judge_packages(facts, packages, expected.python)
            chart.problems += _judge_files(facts, expected, digest)
            chart.problems += _judge_gpus(facts, len(chart.host.ranks), any_has_gpus)
            chart.problems += _judge_transports(facts, expected.python) if len(charts) > 1 else ()
    _judge_streams(charts)


def usual_packages(charts: list[Chart]) -> dict[str, str]:
    """The commonest version of each package that any host has."""
    everyone = [chart.facts.packages for chart in charts if chart.facts]
    names = dict.fromkeys(name for packages in everyone for name in packages)
    return {name: _commonest(packages[name] for packages in everyone if name in packages) for name in names}


def as_rate(bits_a_second: float) -> str:
    megabits = bits_a_second / 1e6
    return f"{megabits / 1000:.1f} Gbit/s" if megabits >= 1000 else f"{megabits:.{0 if megabits >= 10 else 1}f} Mbit/s"


def _commonest(values: Iterable[str]) -> str:
    return next((value for value, _ in Counter(values).most_common(1)), "")


def _judge_packages(facts: Facts, usual: dict[str, str], python: str) -> Iterator[Problem]:
    if facts.core_error:
        yield Problem("Halay", f"Halay's native core does not load ({facts.core_error}). Reinstall Halay there.")
    for name, version in usual.items():
        install = f"`{python} -m pip install {name}=={version}`"
        if name not in facts.packages:
            text = f"it lacks {name}, which other hosts have. If the job uses it, run {install} there."
            yield Problem("packages", text, stops_a_job=False)
        elif facts.packages[name] != version:
            text = f"it has {name} {facts.packages[name]}, but other hosts have {version}. Run {install} there."
            yield Problem("packages", text)


def _judge_transports(facts: Facts, python: str) -> Iterator[Problem]:
    if "torch" not in facts.packages:
        has_mpi = "mpi4py" in facts.packages
        text = f"a job on several hosts needs Gloo, which comes with PyTorch. Run `{python} -m pip install torch` there"
        yield Problem("packages", f"{text}{', or start it with --mpi' * has_mpi}.", stops_a_job=not has_mpi)


def _judge_files(facts: Facts, expected: Expectations, digest: str) -> Iterator[Problem]:
    fix = "Copy it to the same path there, or keep it on a shared file system."
    script = os.path.join(expected.folder, expected.script or "")
    if facts.folder_error:
        yield Problem("files", f"it cannot enter the working folder {expected.folder} ({facts.folder_error}). {fix}")
    elif facts.script_error:
        fix = fix if digest else "No other host has it either: check the path."
        yield Problem("files", f"it cannot read {script} ({facts.script_error}). {fix}")
    elif facts.script_digest != digest:
        whose = "this machine's" if expected.script_digest else "that of other hosts"
        yield Problem("files", f"its {script} differs from {whose}. {fix}")


def _judge_gpus(facts: Facts, slots: int, any_has_gpus: bool) -> Iterator[Problem]:
    if facts.gpu_error:
        text = f"nvidia-smi fails ({facts.gpu_error}). A job that uses GPUs needs a reboot or a new driver there."
        yield Problem("GPUs", text, stops_a_job=any_has_gpus)
    elif any_has_gpus and not facts.gpus:
        text = "it has no GPU, but other hosts have. Leave it out of a job that uses GPUs."
        yield Problem("GPUs", text, stops_a_job=False)
    elif facts.gpus and slots > len(facts.gpus):
        text = (
            f"it has {slots} slots but only {len(facts.gpus)} GPU{'s' * (len(facts.gpus) > 1)}. "
            "Ranks that share a GPU cannot use NCCL: give it one slot for each GPU."
        )
        yield Problem("GPUs", text, stops_a_job=False)
    if facts.gpus and facts.packages.get("torch", "").endswith("+cpu"):
        yield Problem("GPUs", "its PyTorch is built for CPUs only. Install a CUDA build to use the GPUs.", False)


def _judge_streams(charts: list[Chart]) -> None:
    """One warning for all slow links, which often have one cause."""
    streams = {chart: chart.stream for chart in charts if chart.stream}
    fastest = max((stream.bits_a_second for stream in streams.values()), default=0)
    enough = max(_SLOW_BITS_A_SECOND, _SLOW_SHARE_OF_THE_BEST * fastest)
    if slow := [chart for chart, stream in streams.items() if stream.bits_a_second < enough]:
        worst = min(slow, key=lambda chart: streams[chart].bits_a_second)
        text = (
            f"only {as_rate(streams[worst].bits_a_second)} get from {streams[worst].source} to {worst.name}, and the "
            "slowest link sets a job's pace. Check it with `ethtool`, or choose another with --network-interface."
        )
        for chart in slow:
            chart.problems.append(Problem("receives", text, stops_a_job=False))
