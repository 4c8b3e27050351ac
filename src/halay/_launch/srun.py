"""Starting one process on one node of a Slurm allocation, with all that the job has there.

Each node gets a step of its own. In a single step, srun would copy all that we send to every node, so that the traffic
would grow with the square of the nodes, and one stuck node would block the input of all.
"""

import re
import subprocess
from collections import Counter
from collections.abc import Mapping

from halay._launch.job import Share
from halay._launch.node_list import expand_node_list

_QUERY_SECONDS = 20
# srun takes options from these. They describe the user's tasks or an outer step, and would narrow or redirect ours.
_STEP_OPTIONS = re.compile(
    r"SRUN_(CPUS_PER_TASK|EXPORT_ENV)|SLURM_(NTASKS.*|NPROCS|NNODES|CPUS_PER_(TASK|GPU)|TRES_(PER_TASK|BIND)|GPUS"
    r"|GPUS_PER_.*|(CPU|GPU|MEM)_BIND.*|MEM_PER_.*|(STEP_)?GRES|DISTRIBUTION|DIST_PLANESIZE|HOSTFILE|EXACT|EXCLUSIVE"
    r"|HINT|LABELIO|STD(IN|OUT|ERR)MODE|UNBUFFEREDIO|EXPORT_ENV|BCAST|REMOTE_CWD|WORKING_DIR)(_(HET|PACK)_GROUP_\d+)?"
)


def srun_command(node: str, share: Share = Share()) -> list[str]:  # noqa: B008
    """Append the program to run. Start it with `srun_environment`."""
    return [
        "srun",
        *([f"--het-group={share.component}"] if share.component is not None else []),
        f"--nodelist={node}",
        "--nodes=1",
        "--ntasks=1",
        "--overlap",  # The launcher may itself run in a step that holds every CPU.
        "--mem=0",  # All of the job's.
        *_resource_flags(share),
        "--cpu-bind=none",
        "--mpi=none",
        "--export=ALL",
        "--job-name=halay",
        "--quiet",
    ]


def _resource_flags(share: Share) -> list[str]:
    """Left to itself, a step repeats the job's request, which may be for each task or for all nodes together.

    Slurm refuses a --gres above what the job's poorest node has, and only some of its set-ups know --gpus.
    """
    entries = list(filter(None, share.resources.split(",")))
    gpus = [entry for entry in entries if share.is_uneven and entry.startswith("gpu:")]
    values = {
        "--gpus": ",".join(entry.removeprefix("gpu:") for entry in gpus),
        "--gres": ",".join(entry for entry in entries if entry not in gpus),
    }
    return [f"{flag}={value}" for flag, value in values.items() if value]


def srun_environment(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not _STEP_OPTIONS.fullmatch(name)}


def read_shares(environment: Mapping[str, str]) -> dict[str, Share]:
    """Ask the controller, as no variable says how many GPUs the job has on each node."""
    command = ["scontrol", "--details", "show", "job", environment.get("SLURM_JOB_ID", "")]
    try:
        answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_QUERY_SECONDS)
    except (OSError, subprocess.TimeoutExpired):  # Slurm's own choice is right for a request by the node.
        return {}
    return parse_shares(answer.stdout.decode(errors="replace"), command[-1])


def parse_shares(description: str, job_id: str) -> dict[str, Share]:
    """From the output of `scontrol --details show job`, which may describe an array's other jobs too."""
    shares: dict[str, Share] = {}
    for record in re.split(r"^(?=JobId=)", description, flags=re.MULTILINE):
        if not re.search(rf"\b(Het)?JobId={re.escape(job_id)}\s", record):
            continue
        offset = re.search(r"\bHetJobOffset=(\d+)", record)
        requested = ",".join(re.findall(r"\bTresPer\w+=(\S+)", record))
        is_uneven = bool(re.search(r"\bTresPer(Job|Task|Socket)=\S*gpu", record))
        for nodes, listed in re.findall(r"^ +Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", record, re.MULTILINE):
            share = Share(_as_request(listed, requested), int(offset[1]) if offset else None, is_uneven)
            shares |= dict.fromkeys(expand_node_list(nodes), share)
    return shares


def _as_request(listed: str, requested: str) -> str:
    """From entries such as `gpu:a100:2(IDX:0,1)` and `bandwidth(CNT:5)`. A step may name a type only if its job did."""
    counts: Counter[str] = Counter()
    for entry in re.sub(r"\([^)]*\)", "", re.sub(r"\(CNT:(\d+)\)", r":\1", listed)).split(","):
        kind, _, count = entry.rpartition(":")
        if count.isdecimal() and int(count):
            is_named = re.search(rf"\b{re.escape(kind)}([:=,]|$)", requested)
            counts[kind if is_named else kind.partition(":")[0]] += int(count)
    return ",".join(f"{kind}:{count}" for kind, count in counts.items())


def explain_srun_failure(errors: str) -> tuple[str, str] | None:
    """The problem and its fix, if srun's error output shows a known one."""
    if re.search(r"Invalid job id|has expired|already completing or completed", errors):
        return "the allocation has ended", "Get a new one, or unset the SLURM_ variables that it left behind."
    if re.search(r"Communication connection failure|Unable to contact|Socket timed out", errors):
        return "Slurm does not answer", "`sinfo` and `scontrol ping` show what is down."
    return None
