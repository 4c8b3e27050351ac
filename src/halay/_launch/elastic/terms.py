"""From the elastic flags to the terms on which a job changes its size."""

import math
import os
import socket
from collections.abc import Mapping
from typing import Any

from halay._config import CLUSTER_DISCOVERY_SCRIPT, CLUSTER_HOSTFILE, CLUSTER_VARIABLE, Settings
from halay._launch.hosts import MAX_RANKS
from halay._launch.job import Destination, Elasticity, LaunchError, Way

_TIMEOUT_SECONDS = 600.0
_CLUSTER_COOLDOWN = (10.0, 100.0)
_DECIDING_FLAGS = ("--min-np", "--max-np", "--host-discovery-script")


def is_elastic(flags: Mapping[str, Any]) -> bool:
    return any(flag in flags for flag in _DECIDING_FLAGS)


def following_the_cluster(flags: dict[str, Any], environment: Mapping[str, str]) -> dict[str, Any]:
    """In one of our clusters the hostfile changes, and an elastic job that was given it changes along."""
    is_given = os.path.abspath(flags.get("--hostfile", "/")) == CLUSTER_HOSTFILE and CLUSTER_VARIABLE in environment
    if not is_given or flags.keys() & {"--dry-run", "--host-discovery-script", "--hosts"}:
        return flags
    others = {flag: value for flag, value in flags.items() if flag != "--hostfile"}
    # The script may miss the moment in which a node is replaced, and its slots would then stay empty for good.
    return (
        {"--blacklist-cooldown-range": _CLUSTER_COOLDOWN}
        | others
        | {"--host-discovery-script": CLUSTER_DISCOVERY_SCRIPT}
    )


def read_terms(flags: Mapping[str, Any], environment: Mapping[str, str], settings: Settings, slots: int) -> Elasticity:
    """`slots` are those of the host list, if there is one."""
    script = flags.get("--host-discovery-script")
    if flags.get("--mpi"):
        raise LaunchError("MPI cannot go on after a rank's death, so a job with --mpi cannot be elastic. Remove --mpi.")
    if script and ("--hosts" in flags or "--hostfile" in flags):
        raise LaunchError("there is both a host list and a --host-discovery-script. Give one of them.")
    most = flags.get("--max-np", MAX_RANKS)
    first = flags.get("--num-proc") or (flags.get("--min-np", 1) if script else min(slots, most))
    least = flags.get("--min-np", first)
    if not least <= first <= most:
        low, high = (
            ("--min-np", "--max-np") if least > most else ("--min-np", "-np") if least > first else ("-np", "--max-np")
        )
        numbers = {"--min-np": least, "-np": first, "--max-np": most}
        raise LaunchError(f"{low} is {numbers[low]}, which is more than the {numbers[high]} of {high}. Change one.")
    cooldown = flags.get("--blacklist-cooldown-range")
    if cooldown and not (len(cooldown) == 2 and 0 <= cooldown[0] <= cooldown[1]):
        raise LaunchError("--blacklist-cooldown-range takes the least and the most seconds, as in 10 100.")
    return Elasticity(
        first,
        least,
        most,
        script=script,
        default_slots=flags.get("--slots-per-host", 1),
        ssh_port=flags.get("--ssh-port"),
        reset_limit=flags.get("--reset-limit"),
        cooldown=cooldown,
        timeout=_read_timeout(environment.get("HOROVOD_ELASTIC_TIMEOUT", "").strip()),
        warning_seconds=settings.stall.warn_after,
        stall_seconds=settings.stall.fail_after,
        start_seconds=settings.start.fail_after,
    )


def name_of(destination: Destination) -> str:
    """One name for each machine, however a list spells this one."""
    if destination.way is Way.LOCAL:
        return socket.gethostname()
    return destination.name


def _read_timeout(text: str) -> float:
    try:
        if 0 <= (seconds := float(text or _TIMEOUT_SECONDS)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise LaunchError(f"HOROVOD_ELASTIC_TIMEOUT is {text!r}. Set it to a number of seconds.")
