"""What a launch is asked to do."""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from halay._config import Placement

_NAMED_HOSTS = 8


class LaunchError(ValueError):
    """The job cannot start as it was asked for. The text names the cause and the fix."""


class Way(enum.StrEnum):
    """How an agent gets to its host. The value names the process that the switchboard starts."""

    LOCAL = "the agent's parent"
    SSH = "ssh"
    SRUN = "srun"
    TASK = "a task"  # Another scheduler has started it, and it has called the launcher.


class Share(NamedTuple):
    """What a Slurm job has on one node."""

    resources: str = ""  # Generic ones, such as GPUs, as --gres takes them.
    component: int | None = None  # Its part of a heterogeneous job.
    is_uneven: bool = False  # The job asked for GPUs in all or by the task, so its nodes may have different numbers.


class Destination(NamedTuple):
    name: str
    way: Way
    ranks: list[int]
    user: str | None = None
    port: int | None = None
    share: Share = Share()


class Elasticity(NamedTuple):
    """The terms on which a job changes its size."""

    first: int  # The slots that it needs to start.
    least: int
    most: int
    script: str | None = None
    default_slots: int = 1
    ssh_port: int | None = None
    reset_limit: int | None = None
    cooldown: Sequence[float] | None = None
    timeout: float = math.inf  # How long it waits with too few workers.
    # How long it waits for a member before it warns and before it drops it, and for one that has yet to call init().
    warning_seconds: float = math.inf
    stall_seconds: float = math.inf
    start_seconds: float = math.inf


class Route(NamedTuple):
    """How the hosts of a job are reached, if it is elastic or has any but this machine."""

    destinations: list[Destination]
    scheduler: str | None
    identity: str | None
    start_seconds: float
    silence_seconds: float
    verbose: bool = False
    only_check: bool = False  # Hang up when every host is ready.
    elasticity: Elasticity | None = None  # With it, a destination has one rank for each of its slots.
    task_links: Sequence[int] = ()  # With `Way.TASK`: by rank, the descriptor of the connection to its task.


def read_route(fields: Mapping[str, Any]) -> Route:
    destinations = [
        Destination(name, Way(way), ranks, user, port, Share(*share))
        for name, way, ranks, user, port, share in fields["destinations"]
    ]
    elasticity = fields["elasticity"] and Elasticity(*fields["elasticity"])
    return Route(**fields)._replace(destinations=destinations, elasticity=elasticity)


def list_hosts(names: list[str]) -> str:
    more = len(names) - _NAMED_HOSTS
    return ", ".join(names[:_NAMED_HOSTS]) + (f" and {more} more" if more > 0 else "")


class MpiOptions(NamedTuple):
    arguments: list[str]
    binding: list[str] | None
    tcp: bool


class VisibleDevices(NamedTuple):
    """The variable in which each rank gets one device."""

    variable: str
    listed: str | None = None  # The launcher's own list, if that is meant for other hosts too.
    is_assigned: bool = False  # It was set before the command, so no host overrules it.
    if_any: bool = False  # The devices are the host's GPUs, and a host may have none.


@dataclass(frozen=True)
class Job:
    command: list[str]
    placements: list[Placement]
    environment: dict[str, str] = field(repr=False)
    grace_seconds: float
    output_folder: str | None = None
    timestamps: bool = False
    verbose: bool = False
    route: Route | None = None
    mpi: MpiOptions | None = None
    assigned: tuple[str, ...] = ()  # The variables that were set before the command, which no host overrules.
    max_restarts: int = 0
    devices: VisibleDevices | None = None
    is_one_program: bool = False  # The ranks run a plain script, and rank 0 speaks for all.
    # A pickled call that every rank reads. Each rank then has a stream for its result.
    call: bytes | None = field(default=None, repr=False)

    @property
    def is_elastic(self) -> bool:
        return self.route is not None and self.route.elasticity is not None
