"""Every setting that a rank takes from its environment."""

import math
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

RENDEZVOUS_VARIABLE = "HALAY_RENDEZVOUS"
SECRET_VARIABLE = "HALAY_SECRET"

# For each other launcher: the variable that proves it started us, and the one that holds the job's size.
_OTHER_LAUNCHERS = {
    "Open MPI's mpirun": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    "mpiexec": ("PMI_RANK", "PMI_SIZE"),
    "torchrun": ("TORCHELASTIC_RUN_ID", "WORLD_SIZE"),
    "srun": ("SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"),
    "a launcher other than Halay's": ("HOROVOD_RANK", "HOROVOD_SIZE"),
}


@dataclass(frozen=True)
class Placement:
    """Where one rank stands in its job."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    cross_rank: int = 0
    cross_size: int = 1
    hostname: str = field(default_factory=socket.gethostname)

    def as_environment(self) -> dict[str, str]:
        return {f"HOROVOD_{name.upper()}": str(value) for name, value in vars(self).items()}


@dataclass(frozen=True)
class Patience:
    """How many seconds a wait may last before it warns or fails. Infinity turns a limit off."""

    warn_after: float = 60.0
    fail_after: float = math.inf


@dataclass(frozen=True)
class Settings:
    placement: Placement
    rendezvous: str | None
    secret: str = field(repr=False)
    start: Patience
    stall: Patience
    kernels: str | None


def read_settings(environment: Mapping[str, str] = os.environ) -> Settings:
    rendezvous = environment.get(RENDEZVOUS_VARIABLE) or None
    if rendezvous is None:
        _refuse_other_launchers(environment)
    stall = Patience(math.inf)
    if environment.get("HOROVOD_STALL_CHECK_DISABLE", "").lower() in ("", "0", "false"):
        stall = Patience(
            _seconds(environment, "HOROVOD_STALL_CHECK_TIME_SECONDS", Patience.warn_after),
            _seconds(environment, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", math.inf),
        )
    return Settings(
        placement=_read_placement(environment) if rendezvous else Placement(),
        rendezvous=rendezvous,
        secret=environment.get(SECRET_VARIABLE, ""),
        start=Patience(stall.warn_after, _seconds(environment, "HOROVOD_START_TIMEOUT", math.inf)),
        stall=stall,
        kernels=environment.get("HALAY_KERNELS") or None,
    )


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The cores that this process may run on, less what a container's CPU quota takes away."""
    cores = len(os.sched_getaffinity(0))
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        for ancestor in (Path(group), *Path(group).parents):
            folder = cgroups / controllers / ancestor.relative_to("/")
            limit = _read(folder / "cpu.max").split() or [
                _read(folder / "cpu.cfs_quota_us"),
                _read(folder / "cpu.cfs_period_us"),
            ]
            if all(number.isdecimal() for number in limit):
                cores = min(cores, max(1, int(limit[0]) // int(limit[1])))
    return cores


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _read_placement(environment: Mapping[str, str]) -> Placement:
    numbers = []
    for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE"):
        text = environment.get(f"HOROVOD_{name}", "")
        if not text.isdecimal():
            raise ValueError(
                f"HOROVOD_{name} is {text!r}, not a whole number. The launcher sets it: leave it unchanged."
            )
        numbers.append(int(text))
    rank, size, local_rank, local_size, cross_rank, cross_size = numbers
    hostname = environment.get("HOROVOD_HOSTNAME") or socket.gethostname()
    return Placement(rank, size, local_rank, local_size, cross_rank, cross_size, hostname)


def _seconds(environment: Mapping[str, str], name: str, default: float) -> float:
    text = environment.get(name, "").strip()
    if not text:
        return default
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ValueError(f"{name} is {text!r}. Set it to a number of seconds, or to 0 for no limit.")
    return seconds or math.inf


def _refuse_other_launchers(environment: Mapping[str, str]) -> None:
    # Going on would train N separate models, each of which believes that it is the whole job.
    for launcher, (marker, size) in _OTHER_LAUNCHERS.items():
        count = environment.get(size, "")
        if marker in environment and count.isdecimal() and int(count) > 1:
            raise NotImplementedError(
                f"This process is one of {count} started by {launcher} ({size}={count}), which Halay does "
                f"not support yet. Start the job with `horovodrun -np {count} python ...`."
            )
