"""What an agent is told before it starts ranks, and the frames that carry it."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from halay._config import Placement
from halay._control.messages import new_secret
from halay._launch.environment import user_name
from halay._launch.job import Job, LaunchError
from halay._launch.link import Kind, from_wire, pack_fields, to_wire


class Order(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    placements: list[Placement]
    grace_seconds: float
    secret: str
    # The descriptor that rank 0 gets as its standard input. With None, that comes over the link.
    input: int | None = 0
    is_mpirun: bool = False  # The one process to start is mpirun, and the ranks are its own.
    # Only for a job that has a switchboard: the launcher's surroundings, which an agent takes on.
    folder: str = ""
    umask: int = 0
    user: str = ""
    scheduler: str | None = None
    assigned: tuple[str, ...] = ()
    silence_seconds: float = 0.0
    host_index: int = 0

    def pack(self) -> bytes:
        wired = {
            "command": [to_wire(word) for word in self.command],
            "environment": {to_wire(name): to_wire(value) for name, value in self.environment.items()},
            "placements": [vars(placement) for placement in self.placements],
            "folder": to_wire(self.folder),
        }
        return pack_fields(Kind.ORDER, **self._asdict() | wired)


def read_order(fields: Mapping[str, Any]) -> Order:
    return Order(**fields)._replace(
        command=[from_wire(word) for word in fields["command"]],
        environment={from_wire(name): from_wire(value) for name, value in fields["environment"].items()},
        placements=[Placement(**each) for each in fields["placements"]],
        folder=from_wire(fields["folder"]),
    )


def make_order(job: Job) -> Order:
    order = Order(job.command, job.environment, job.placements, job.grace_seconds, new_secret())
    if job.mpi is not None:
        return order._replace(placements=job.placements[:1], is_mpirun=True)
    if job.route is None:
        return order
    return order._replace(
        folder=_working_folder(),
        umask=_umask(),
        user=user_name(),
        scheduler=job.route.scheduler,
        assigned=job.assigned,
        silence_seconds=job.route.silence_seconds,
    )


def _working_folder() -> str:
    """As the user named it: a link such as /home may lead to a different place on each host."""
    try:
        folder = os.getcwd()
    except OSError:
        raise LaunchError("the current folder has been removed. Change to one that every host has.") from None
    named = os.environ.get("PWD", "")
    return named if os.path.isabs(named) and os.path.realpath(named) == folder else folder


def _umask() -> int:
    """os.umask reads it only by changing it, which the caller's other threads would see."""
    with open("/proc/self/status", "rb") as status:
        return next((int(line.split()[1], 8) for line in status if line.startswith(b"Umask:")), 0o022)
