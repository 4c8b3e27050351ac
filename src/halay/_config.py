"""Every setting that a rank takes from its environment."""

import enum
import json
import math
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

RENDEZVOUS_VARIABLE = "HALAY_RENDEZVOUS"
SECRET_VARIABLE = "HALAY_SECRET"
WORKER_VARIABLE = "HALAY_WORKER"
# What the launcher collects for the timeline and for --profile, and the descriptor and inode of the pipe to it.
COLLECTED_VARIABLE = "HALAY_COLLECTED"
COLLECTOR_VARIABLE = "HALAY_COLLECTOR"
TIMELINE_VARIABLE = "HOROVOD_TIMELINE"
BUCKET_LIMIT_VARIABLE = "HOROVOD_FUSION_THRESHOLD"
# Far above any bucket, and small enough to travel as an int32.
NO_BUCKET_LIMIT = 2**31 - 1
# On every node of a cluster that Halay has made.
CLUSTER_VARIABLE = "HALAY_CLUSTER"
CLUSTER_HOSTFILE = "/etc/mpi/hostfile"
CLUSTER_DISCOVERY_SCRIPT = "/etc/mpi/discover_hosts.sh"
RAY_JOB_VARIABLE = "HALAY_RAY_JOB"
# Our launcher sets torchrun's variables too. Its TORCHELASTIC_RUN_ID begins with this.
RUN_ID_PREFIX = "halay-"
# Every thread that Halay starts in a rank has this name. None of them makes collective calls, so with no other thread
# present, ranks that wait for each other are deadlocked.
THREAD_NAME = "halay"
FREEZE_ADVICE = (
    "To pause a rank, as a debugger does, set --heartbeat-timeout-seconds (HALAY_HEARTBEAT_TIMEOUT_SECONDS) to 0."
)

# Without an agent, nobody reports a rank that dies before it calls init(). So that wait has an end.
_UNSUPERVISED_START_SECONDS = 600.0
_UNREACHABLE_SECONDS = 30.0
_HEARTBEAT_SECONDS = 10.0
_CHECKPOINT_SECONDS = 60.0
# Slurm numbers its batch, external and interactive steps from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFF00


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

    def is_warning_near(self, waited: float) -> bool:
        """Ranks reach the limit at slightly different times, and must still agree on which of them warns."""
        return waited >= max(0.75 * self.warn_after, self.warn_after - 1)


@dataclass(frozen=True)
class Checkpointing:
    folder: Path
    seconds: float  # The least time between two writes. With 0, each commit is written unless a write is under way.


@dataclass(frozen=True)
class Timing:
    """What is recorded of the calls."""

    timeline: str = ""
    marks_cycles: bool = False
    attempt: int = 0  # How often the job has been restarted.
    pipe: tuple[int, ...] = ()
    # The rest is what the launcher collects.
    profiles: bool = False
    launchers_timeline: str = ""
    origin: float = 0.0
    is_under_mpirun: bool = False

    @property
    def timeline_path(self) -> str:
        """Empty if the script is to name it."""
        return "" if self.timeline == "DYNAMIC" else self.timeline


class Mode(enum.StrEnum):
    """How a plain script is distributed. The value is its flag, without the hyphens."""

    AUTO = "auto"
    SPLIT_DATA = "split-data"
    SHARD = "shard"


class Launcher(enum.Enum):
    """What started this process."""

    NONE = "no launcher"
    HALAY = "horovodrun"
    TORCHRUN = "torchrun"
    OPEN_MPI = "Open MPI's mpirun"
    MPICH = "mpiexec"
    SRUN = "srun"
    RAY = "RayExecutor"


# The variables in which each launcher gives the rank, the job's size, and the number of ranks on this host.
_PLACES = {
    Launcher.TORCHRUN: ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    Launcher.OPEN_MPI: ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    Launcher.MPICH: ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    Launcher.SRUN: ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ""),
}
# Where launchers that Halay cannot ask for more give the rank: PMIx, mpiexec -pmi-port, MVAPICH, and Cray's two.
_FOREIGN_RANKS = ("PMIX_RANK", "PMI_ID", "PMI_RANK", "MV2_COMM_WORLD_RANK", "PALS_RANKID", "ALPS_APP_PE")


@dataclass(frozen=True)
class Settings:
    launcher: Launcher
    # Other launchers give only the rank and the size. Its `local_size` is then 0 unless they tell that too.
    placement: Placement
    rendezvous: str | None
    secret: str = field(repr=False)
    secret_file: Path
    start: Patience
    stall: Patience
    kernels: str | None
    interfaces: tuple[str, ...]
    uses_mpi: bool
    unreachable_seconds: float
    heartbeat_seconds: float
    # The torch back end that carries the tensors of each type of device.
    device_backends: Mapping[str, str]
    # What another launcher says about how the ranks can meet.
    launcher_variables: Mapping[str, str] = field(repr=False)
    # Only in an elastic job: this process's number for life, and how often the job has dealt out ranks.
    worker: int | None = None
    generation: int = 0
    timing: Timing = Timing()


def read_settings(environment: Mapping[str, str] = os.environ, *, has_communicator: bool = False) -> Settings:
    """`has_communicator` says that the script has brought its own MPI, which knows the job whatever started it."""
    launcher = find_launcher(environment)
    if launcher is Launcher.NONE and not has_communicator:
        _refuse_unknown_launcher(environment)
    is_ours = launcher is Launcher.HALAY
    start_seconds = math.inf if is_ours else _UNSUPERVISED_START_SECONDS
    stall = Patience(math.inf)
    if environment.get("HOROVOD_STALL_CHECK_DISABLE", "").lower() in ("", "0", "false"):
        stall = Patience(
            _seconds(environment, "HOROVOD_STALL_CHECK_TIME_SECONDS", Patience.warn_after),
            _seconds(environment, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", math.inf),
        )
    return Settings(
        launcher=launcher,
        placement=_read_placement(environment, launcher),
        rendezvous=environment[RENDEZVOUS_VARIABLE] if is_ours else None,
        secret=environment.get(SECRET_VARIABLE, ""),
        secret_file=read_state_folder(environment) / "secret",
        start=Patience(stall.warn_after, _seconds(environment, "HOROVOD_START_TIMEOUT", start_seconds)),
        stall=stall,
        kernels=environment.get("HALAY_KERNELS") or None,
        interfaces=read_interfaces(environment),
        uses_mpi=_uses_mpi(environment, launcher, has_communicator),
        unreachable_seconds=_seconds(environment, "HOROVOD_GLOO_TIMEOUT_SECONDS", _UNREACHABLE_SECONDS),
        heartbeat_seconds=read_heartbeat_seconds(environment),
        device_backends=read_device_backends(environment),
        launcher_variables={
            name: value
            for name, value in environment.items()
            if name.startswith(("SLURM_", "MASTER_", "TORCHELASTIC_", "PMI_", "PMIX_NAMESPACE", "OMPI_MCA_orte_pre"))
            or name == RAY_JOB_VARIABLE
        },
        worker=int(environment[WORKER_VARIABLE]) if is_ours and environment.get(WORKER_VARIABLE) else None,
        timing=read_timing(environment),
    )


def read_state_folder(environment: Mapping[str, str] = os.environ) -> Path:
    """XDG's rule: a relative path is ignored."""
    state = environment.get("XDG_STATE_HOME", "")
    return Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "halay")


def read_timing(environment: Mapping[str, str]) -> Timing:
    attempt = environment.get("TORCHELASTIC_RESTART_COUNT", "")
    return Timing(
        environment.get(TIMELINE_VARIABLE, ""),
        environment.get("HOROVOD_TIMELINE_MARK_CYCLES", "").lower() not in ("", "0", "false"),
        int(attempt) if attempt.isdecimal() else 0,
        tuple(map(int, _items(environment.get(COLLECTOR_VARIABLE, "")))),
        **json.loads(environment.get(COLLECTED_VARIABLE) or "{}"),
    )


def read_interfaces(environment: Mapping[str, str]) -> tuple[str, ...]:
    return _items(environment.get("HOROVOD_GLOO_IFACE", ""))


def read_heartbeat_seconds(environment: Mapping[str, str]) -> float:
    """How long a rank may be frozen."""
    return _seconds(environment, "HALAY_HEARTBEAT_TIMEOUT_SECONDS", _HEARTBEAT_SECONDS)


def read_bucket_limit(environment: Mapping[str, str] = os.environ) -> int:
    """The most bytes in a bucket. HOROVOD_AUTOTUNE is not read: Halay always chooses the sizes, within this limit."""
    text = environment.get(BUCKET_LIMIT_VARIABLE, "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"{BUCKET_LIMIT_VARIABLE} is {text!r}. Set it to a number of bytes, or to 0 for no buckets.")
    return min(int(text or NO_BUCKET_LIMIT), NO_BUCKET_LIMIT)


def read_checkpointing(environment: Mapping[str, str] = os.environ) -> Checkpointing | None:
    text = environment.get("HALAY_CHECKPOINT_SECONDS", "").strip()
    seconds = _number(text) if text else _CHECKPOINT_SECONDS
    if not 0 <= seconds < math.inf:
        raise ValueError(f"HALAY_CHECKPOINT_SECONDS is {text!r}. Give a number of seconds, or 0 for every commit.")
    folder = environment.get("HALAY_CHECKPOINT_DIR")
    return Checkpointing(Path(folder).expanduser().absolute(), seconds) if folder else None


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


def find_launcher(environment: Mapping[str, str] = os.environ) -> Launcher:
    """The innermost one: torchrun and mpirun often run inside a Slurm step, and the ranks inherit its variables."""
    step = environment.get("SLURM_STEP_ID", "")
    is_step = step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP
    # Only torchrun sets the last two, and our launcher takes those of an outer one away.
    if environment.keys() >= {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_ERROR_FILE"}:
        return Launcher.TORCHRUN
    if environment.get(RENDEZVOUS_VARIABLE):
        return Launcher.HALAY
    if environment.get(RAY_JOB_VARIABLE):
        return Launcher.RAY
    if "TORCHELASTIC_RUN_ID" in environment and not _has_our_torch_variables(environment):
        return Launcher.TORCHRUN
    if "OMPI_COMM_WORLD_RANK" in environment:
        return Launcher.OPEN_MPI
    if "PMI_RANK" in environment and "PMI_SIZE" in environment and ("MPI_LOCALNRANKS" in environment or not is_step):
        return Launcher.MPICH
    tasks = environment.get("SLURM_STEP_NUM_TASKS") if is_step else None
    # A batch script or an image may export these for PyTorch, and then every task inherits the same RANK.
    is_inherited = tasks is not None and environment.get("WORLD_SIZE") in ("1", tasks)
    has_all_four = environment.keys() >= {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}
    if has_all_four and not is_inherited and not _has_our_torch_variables(environment):
        return Launcher.TORCHRUN
    return Launcher.SRUN if tasks else Launcher.NONE


def _has_our_torch_variables(environment: Mapping[str, str]) -> bool:
    return environment.get("TORCHELASTIC_RUN_ID", "").startswith(RUN_ID_PREFIX)


def _refuse_unknown_launcher(environment: Mapping[str, str]) -> None:
    """Going on would train N separate models, each of which believes that it is the whole job."""
    if "HOROVOD_RANK" in environment and environment.get("HOROVOD_SIZE", "1") != "1":
        raise ValueError(
            f"HOROVOD_SIZE is {environment['HOROVOD_SIZE']}, but this process was not started by Halay's horovodrun. "
            "If the old Horovod's launcher started it, uninstall that. Otherwise unset HOROVOD_RANK and HOROVOD_SIZE."
        )
    if (
        "RANK" in environment
        and environment.get("WORLD_SIZE", "1") != "1"
        and not _has_our_torch_variables(environment)
    ):
        raise ValueError(
            f"WORLD_SIZE is {environment['WORLD_SIZE']}, but the ranks cannot meet without MASTER_ADDR and "
            "MASTER_PORT. Set both, or unset RANK and WORLD_SIZE to run alone."
        )
    for name in _FOREIGN_RANKS:
        if environment.get(name, "0") != "0":
            raise ValueError(
                f"{name} is {environment[name]}, so this process is one of several, from a launcher that Halay does "
                f"not know. Call init(comm=MPI.COMM_WORLD) with mpi4py, or unset {name} to run alone."
            )


def _read_placement(environment: Mapping[str, str], launcher: Launcher) -> Placement:
    def number(name: str) -> int:
        text = environment.get(name, "")
        if not text.isdecimal():
            raise ValueError(f"{name} is {text!r}, not a whole number. The launcher sets it: leave it unchanged.")
        return int(text)

    if launcher is Launcher.NONE:
        return Placement()
    if launcher in (Launcher.HALAY, Launcher.RAY):
        names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")
        rank, size, local_rank, local_size, cross_rank, cross_size = (number(f"HOROVOD_{name}") for name in names)
        hostname = environment.get("HOROVOD_HOSTNAME") or socket.gethostname()
        return Placement(rank, size, local_rank, local_size, cross_rank, cross_size, hostname)
    rank_name, size_name, local_size_name = _PLACES[launcher]
    rank, size = number(rank_name), number(size_name)
    if rank >= size:
        raise ValueError(f"{rank_name} is {rank}, but {size_name} is only {size}. Ranks are numbered from 0.")
    if size == 1 or (launcher is Launcher.SRUN and environment.get("SLURM_STEP_NUM_NODES") == "1"):
        return Placement(rank, size, local_size=size)
    return Placement(rank, size, local_size=number(local_size_name) if local_size_name in environment else 0)


def _uses_mpi(environment: Mapping[str, str], launcher: Launcher, has_communicator: bool) -> bool:
    is_usual = has_communicator or launcher in (Launcher.OPEN_MPI, Launcher.MPICH)
    for name in ("HOROVOD_CPU_OPERATIONS", "HOROVOD_CONTROLLER"):
        choice = environment.get(name, "").lower()
        if choice in ("gloo", "mpi"):  # MPI works only under a launcher that it knows.
            return choice == "mpi" and (is_usual or launcher is Launcher.SRUN)
    return is_usual


def read_device_backends(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    backends = {"cuda": "nccl"}
    for item in _items(environment.get("HALAY_DEVICE_BACKENDS", "")):
        device, _, backend = item.partition(":")
        if not device or not backend:
            raise ValueError(f"HALAY_DEVICE_BACKENDS holds {item!r}. Each entry is DEVICE:BACKEND, as in cuda:nccl.")
        backends[device] = backend
    return backends


def _items(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def _seconds(environment: Mapping[str, str], name: str, default: float) -> float:
    text = environment.get(name, "").strip()
    if not text:
        return default
    if not (seconds := _number(text)) >= 0:
        raise ValueError(f"{name} is {text!r}. Set it to a number of seconds, or to 0 for no limit.")
    return seconds or math.inf


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
