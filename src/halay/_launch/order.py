"""What an agent is told before it starts ranks, and the frame that carries it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from halay._config import Placement
from halay._launch.job import VisibleDevices
from halay._launch.link import Kind, from_wire, pack_fields, to_wire


class Order(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    placements: list[Placement]
    grace_seconds: float
    job: tuple[str, str, int]  # Its id, and the launcher's host and process.
    secret: str | None = None  # An agent that is alone makes its own.
    # The descriptor that rank 0 gets as its standard input. With None, that comes over the link.
    input: int | None = 0
    is_mpirun: bool = False  # The one process to start is mpirun, and the ranks are its own.
    devices: VisibleDevices | None = None
    # Only for a job that has a switchboard: the launcher's surroundings, which an agent takes on.
    folder: str = ""
    umask: int = 0
    user: str = ""
    scheduler: str | None = None
    assigned: tuple[str, ...] = ()
    silence_seconds: float = 0.0
    host_index: int = 0
    host_count: int = 1
    elastic_host: str = ""  # In an elastic job, this host's name. Workers are then ordered one by one.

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
        devices=fields["devices"] and VisibleDevices(*fields["devices"]),
    )
