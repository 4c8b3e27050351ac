"""The variables that ranks start with."""

import contextlib
import os
import pwd
import re
from collections.abc import Collection, Mapping
from pathlib import Path

CALL_VARIABLE = "HALAY_CALL_DESCRIPTORS"
MPI_PLAN_VARIABLE = "HALAY_MPI_PLAN"
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
# These describe one host or one login, and would mislead on another.
_OF_THE_HOST = (
    r"HOST|HOSTNAME|SSH_.*|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY|XDG_RUNTIME_DIR|XDG_SESSION_.*|DBUS_SESSION_BUS_ADDRESS"
    r"|KRB5CCNAME|TMUX|TMUX_PANE|STY|NVIDIA_VISIBLE_DEVICES"
)
_OF_THE_ACCOUNT = r"HOME|USER|LOGNAME|SHELL|MAIL"
# A scheduler sets these for each node. Outside an allocation they are the user's, and meant for every host.
_OF_THE_NODE = (
    r"(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|TMPDIR|PBS_(V?NODENUM|TASKNUM)|SLURMD_.*"
    r"|SLURM_(.*_ON_NODE|STEP_?ID|STEP_.*|JOB_GPUS|TOPOLOGY_.*|(CPU|MEM)_BIND.*|TASK_PID|GTIDS|SRUN_.*|TMPDIR"
    r"|PROCID|LOCALID|NODEID)|SLINGSHOT_.*"
)


def inherited_environment() -> dict[str, str]:
    """This process's environment, without the LC_CTYPE that Python adds when it starts in the C locale."""
    environment = dict(os.environ)
    if environment.get("LC_CTYPE") in ("C.UTF-8", "C.utf8", "UTF-8"):
        with contextlib.suppress(OSError):
            at_start = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
            del environment["LC_CTYPE"]
            for entry in at_start:
                if entry.startswith("LC_CTYPE="):
                    environment["LC_CTYPE"] = entry.partition("=")[2]
    return environment


def user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # A container may run as a user that it doesn't list.
        return str(os.getuid())


def interface_list(names: str | Collection[str]) -> str:
    """As HOROVOD_GLOO_IFACE takes it. Horovod's Python calls are given a set, a list or one string."""
    return names if isinstance(names, str) else ",".join(sorted(names))


def belongs_to_host(name: str, *, scheduled: bool, other_user: bool = False) -> bool:
    patterns = [_OF_THE_HOST] + [_OF_THE_NODE] * scheduled + [_OF_THE_ACCOUNT] * other_user
    return any(re.fullmatch(pattern, name) for pattern in patterns)


def transplant(
    given: Mapping[str, str], own: Mapping[str, str], assigned: Collection[str], *, scheduled: bool, other_user: bool
) -> dict[str, str]:
    """The launcher's environment for another host, whose login has the variables `own`."""

    def is_own(name: str) -> bool:
        return name not in assigned and belongs_to_host(name, scheduled=scheduled, other_user=other_user)

    environment = {name: value for name, value in given.items() if not is_own(name)}
    environment |= {name: value for name, value in own.items() if is_own(name)}
    if "HOSTNAME" in given and is_own("HOSTNAME"):  # srun brings the launcher's along.
        environment["HOSTNAME"] = os.uname().nodename
    return environment


def thread_limits(environment: Mapping[str, str], cores: int, ranks: int) -> dict[str, str]:
    """The variables that give each rank its share of the cores, and overrule nothing that the user set."""
    share = str(max(1, cores // ranks))
    if environment.get("OMP_NUM_THREADS"):
        return {}
    if any(map(environment.get, _THREAD_VARIABLES)):
        # A library prefers its own variable to this one, so the user's count stands where it applies.
        return {"OMP_NUM_THREADS": share}
    return dict.fromkeys(_THREAD_VARIABLES, share)
