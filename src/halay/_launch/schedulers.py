"""The hosts that a batch scheduler has given to this job, and how many ranks belong on each."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from halay._launch.hostfile import parse_hostfile, read_text, split_lines
from halay._launch.hosts import MAX_HOSTS, NAME, Host, quote
from halay._launch.job import LaunchError
from halay._launch.node_list import expand_counts, expand_node_list

_T = TypeVar("_T")
_COUNT = re.compile("[0-9]{1,9}")
_COMPONENT = re.compile(r"SLURM_JOB_NODELIST_HET_GROUP_([0-9]{1,9})")


class Allocation(NamedTuple):
    scheduler: str
    hosts: list[Host]
    doubt: str = ""  # What to tell a user who relies on these slots, if they are a guess.


def read_allocation(environment: Mapping[str, str], resources: Mapping[str, str] | None = None) -> Allocation | None:
    """None outside a scheduler's job.

    `resources` are what Slurm's controller says that the job has on each node, such as `gpu:a100:2`. Without them the
    variables must do, which leave out how `--gpus` is spread and, under salloc, all of `--gres`.
    """
    # Slurm comes first, as its wrapper for qsub sets PBS's variables too.
    if components := _slurm_components(environment):
        hosts, doubt = [], ""
        for job in components:
            part = _read_slurm(job, resources or {})
            hosts += part.hosts
            doubt = doubt or part.doubt
            if len(hosts) > MAX_HOSTS:
                raise LaunchError(f"the Slurm job has more than {MAX_HOSTS:,} hosts, which is the limit.")
        return Allocation("Slurm", hosts, doubt)
    if path := environment.get("PBS_NODEFILE"):
        return Allocation("PBS", parse_hostfile(read_text(path, "PBS_NODEFILE"), f"PBS_NODEFILE {path}"))
    if words := environment.get("LSB_MCPU_HOSTS", "").split():
        return Allocation("LSF", [_counted_host(words[n : n + 2], "LSB_MCPU_HOSTS") for n in range(0, len(words), 2)])
    if path := environment.get("PE_HOSTFILE"):
        return Allocation("SGE", _read_grid_engine(path))
    return None


def count_gpus(request: str) -> int:
    """From `4`, `a100:4`, `a100:2,v100:1` or `gpu:a100:4`."""
    counts = [entry.rpartition(":")[2] for entry in request.split(",")]
    if not all(map(_COUNT.fullmatch, counts)):
        raise LaunchError(f"{quote(request)} is not a number of GPUs such as 4 or a100:4.")
    return sum(map(int, counts))


class _SlurmJob(NamedTuple):
    """The variables of a job, or of one component of a heterogeneous job."""

    environment: Mapping[str, str]
    suffix: str = ""

    def get(self, name: str) -> str:
        return self.environment.get(f"SLURM_{name}{self.suffix}", "")

    def read(self, name: str, parse: Callable[[str], _T]) -> _T | None:
        try:
            return parse(self.get(name)) if self.get(name) else None
        except LaunchError as error:
            raise LaunchError(f"SLURM_{name}{self.suffix}: {error}") from None


def _slurm_components(environment: Mapping[str, str]) -> list[_SlurmJob]:
    numbers = sorted(int(match[1]) for match in map(_COMPONENT.fullmatch, environment) if match)
    jobs = [_SlurmJob(environment, f"_HET_GROUP_{number}") for number in numbers] or [_SlurmJob(environment)]
    return [job for job in jobs if job.get("JOB_NODELIST") or job.get("NODELIST")]


def _read_slurm(job: _SlurmJob, resources: Mapping[str, str]) -> Allocation:
    nodes = job.read("JOB_NODELIST", expand_node_list) or job.read("NODELIST", expand_node_list) or []
    tasks = _tasks(job, nodes)
    # Slurm counts CPUs as tasks if none were asked for. A single task on each node is a launcher's, as for torchrun.
    asked_for_ranks = (job.get("NTASKS") or job.get("NTASKS_PER_NODE")) and max(tasks) > 1
    slots, doubt = tasks, ""
    if not asked_for_ranks and not job.get("GPUS_PER_TASK"):
        gpus, doubt = _gpus(job, nodes, resources)
        slots = gpus if any(gpus) else tasks
    return Allocation("Slurm", [Host(node, count) for node, count in zip(nodes, slots, strict=True)], doubt)


def _tasks(job: _SlurmJob, nodes: list[str]) -> list[int]:
    tasks = job.read("TASKS_PER_NODE", expand_counts) or [job.read("NTASKS_PER_NODE", _count_tasks) or 1] * len(nodes)
    if len(tasks) == len(nodes):
        return tasks
    # Inside a step, the variable describes that step's nodes only.
    step_nodes = job.read("STEP_NODELIST", expand_node_list) or []
    if len(tasks) != len(step_nodes):
        raise LaunchError(
            f"SLURM_TASKS_PER_NODE{job.suffix} describes {len(tasks)} nodes, but the job has {len(nodes)}. "
            "Leave Slurm's variables as Slurm sets them."
        )
    step_tasks = dict(zip(step_nodes, tasks, strict=True))
    return [step_tasks.get(node, 1) for node in nodes]


def _count_tasks(text: str) -> int:
    if not _COUNT.fullmatch(text):
        raise LaunchError(f"{quote(text)} is not a number of tasks.")
    return int(text)


def _gpus(job: _SlurmJob, nodes: list[str], resources: Mapping[str, str]) -> tuple[list[int], str]:
    if on_each := job.read("GPUS_PER_NODE", count_gpus):
        return [on_each] * len(nodes), ""
    if all(node in resources for node in nodes):
        listed = (re.findall(r"(?:^|,)(gpu:[^,]+)", resources[node]) for node in nodes)
        return [sum(map(count_gpus, entries)) for entries in listed], ""
    # This one is about the node that we are on, and has no suffix.
    is_ours = job.suffix in ("", "_HET_GROUP_0")
    here = (_SlurmJob(job.environment).read("GPUS_ON_NODE", count_gpus) if is_ours else 0) or 0
    if not (total := job.read("GPUS", count_gpus)):
        return [here] * len(nodes), ""
    each, extra = divmod(total, len(nodes))
    doubt = (
        f"taking the job's {total} GPUs to be spread evenly over its nodes, which Slurm doesn't promise. "
        "Ask for --gpus-per-node to be sure."
    )
    return [each + (n < extra) for n in range(len(nodes))], doubt if len(nodes) > 1 else ""


def _read_grid_engine(path: str) -> list[Host]:
    """Each line has a host, its slots, a queue and a range of processors."""
    source = f"PE_HOSTFILE {path}"
    lines = enumerate(split_lines(read_text(path, "PE_HOSTFILE"), source), 1)
    hosts = [_counted_host(line.split()[:2], f"{source}, line {n}") for n, line in lines if line.strip()]
    if not hosts:
        raise LaunchError(f"{source} names no host.")
    return hosts


def _counted_host(words: list[str], source: str) -> Host:
    if len(words) != 2 or not NAME.fullmatch(words[0]) or not _COUNT.fullmatch(words[1]) or not int(words[1]):
        raise LaunchError(f"{source}: {quote(' '.join(words))} is not a host and its number of slots.")
    return Host(words[0], int(words[1]))
