"""Host lists, and where the ranks go."""

import ipaddress
import re
import socket
from typing import NamedTuple

from halay._config import Placement
from halay._launch.flags import REMOTE_HOSTS
from halay._launch.job import LaunchError, NotSupportedError

_ENTRY = re.compile(
    r"(?:(?P<user>\w[\w.-]*)@)?(?:\[(?P<address>[\w:.%]+)\]|(?P<name>\w[\w.-]*))(?::(?P<slots>[0-9]{1,9}))?"
)


class Host(NamedTuple):
    name: str
    slots: int = 1
    user: str | None = None


def parse_hosts(text: str) -> list[Host]:
    """Read a list such as `a:2,me@b,[::1]:2`."""
    hosts = []
    for entry in filter(None, map(str.strip, text.split(","))):
        match = _ENTRY.fullmatch(entry)
        if not match or int(match["slots"] or 1) < 1:
            raise LaunchError(
                f"{entry!r} in the host list is not HOST or HOST:SLOTS with 1 or more slots, "
                "as in localhost:2 or [::1]:2."
            )
        hosts.append(Host(match["name"] or match["address"], int(match["slots"] or 1), match["user"]))
    if not hosts:
        raise LaunchError("the host list is empty. Name a host, as in -H localhost:2.")
    return hosts


def place(hosts: list[Host], size: int | None) -> list[Placement]:
    """Place `size` ranks, or one on every slot. All names of this machine count as one host."""
    for host in hosts:
        if host.user:
            raise NotSupportedError(
                f"{host.user}@{host.name} in the host list needs SSH, which is not supported yet. "
                "Run on this machine with -np N."
            )
        if not is_this_machine(host.name):
            raise NotSupportedError(f"{host.name} in the host list (-H) is not this machine: {REMOTE_HOSTS}")
    slots = sum(host.slots for host in hosts)
    size = size or slots
    if size > slots:
        raise LaunchError(
            f"-np asks for {size} ranks, but the host list has only {slots} slot{'s' * (slots > 1)}. "
            f"Lower -np, or give more slots, as in -H localhost:{size}."
        )
    return [Placement(rank, size, local_rank=rank, local_size=size) for rank in range(size)]


def is_this_machine(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        name, own = name.lower(), socket.gethostname().lower()
        short = own.partition(".")[0]
        if name in ("localhost", "localhost.localdomain", own, short):
            return True
        # A look-up can take seconds, so only a name that looks like ours gets one.
        return name.startswith(f"{short}.") and name == socket.getfqdn().lower()
    if address.is_loopback:
        return True
    try:  # Only an address of one of our interfaces can be bound. Nothing is sent.
        with socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6) as probe:
            probe.bind((name, 0))
    except OSError:
        return False
    return True
