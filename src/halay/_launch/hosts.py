"""Host lists, and where the ranks go."""

import functools
import ipaddress
import os
import pwd
import re
import socket
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from halay._config import Placement
from halay._control.addresses import own_addresses
from halay._launch.job import LaunchError

MAX_HOSTS = 100_000
MAX_RANKS = 1_000_000
MAX_RANKS_ON_A_HOST = 4096  # MAX_MEMBERS in native/channel.h
_MAX_QUOTED = 80

# These become arguments of ssh and srun, and may reach a shell through the user's ProxyCommand.
NAME = re.compile(r"\w[\w.-]{0,254}", re.ASCII)
USER = re.compile(r"\w[\w.@-]{0,254}", re.ASCII)
# The nodes of a local cluster share a network, and each has such an address. Systems use only 127.0.x.x for themselves.
_OF_A_LOCAL_NODE = re.compile(r"127\.[1-9]")
_ENTRY = re.compile(
    rf"(?:(?P<user>{USER.pattern})@)?(?:\[(?P<address>[^]]+)\]|(?P<name>{NAME.pattern}))(?::(?P<slots>\d{{1,9}}))?",
    re.ASCII,
)


class Host(NamedTuple):
    name: str
    slots: int = 1
    user: str | None = None
    port: int | None = None


class Seating(NamedTuple):
    """A host and its ranks."""

    host: Host
    placements: list[Placement]


def parse_hosts(text: str) -> list[Host]:
    """Read a list such as `a:2,me@b,[::1]:2`."""
    hosts = []
    for entry in filter(None, map(str.strip, text.split(","))):
        host = parse_host(entry)
        if host is None or host.slots < 1:
            hint = " To use a Slurm allocation's nodes, leave the list out." if re.search(r"\w\[\d", entry) else ""
            raise LaunchError(
                f"{quote(entry)} in the host list is not HOST or HOST:SLOTS with 1 or more slots, "
                f"as in node1:2 or [::1]:2.{hint}"
            )
        hosts.append(host)
    if not hosts:
        raise LaunchError("the host list is empty. Name a host, as in -H localhost:2.")
    return hosts


def parse_host(entry: str) -> Host | None:
    """Read `[USER@]HOST[:SLOTS]`, in which an IPv6 address has brackets."""
    match = _ENTRY.fullmatch(entry)
    if not match or (match["address"] and not is_ipv6(match["address"])):
        return None
    return Host(match["name"] or match["address"], int(match["slots"] or 1), match["user"])


def is_ipv6(text: str) -> bool:
    return bool(re.fullmatch(r"[\w.]*:[\w:.]*(%\w[\w.-]{0,14})?", text, re.ASCII) and _as_address(text))


def quote(text: str) -> str:
    """For a message about bad input, which may be of any length."""
    return repr(text if len(text) <= _MAX_QUOTED else f"{text[:_MAX_QUOTED]}...")


def merge(hosts: Iterable[Host]) -> list[Host]:
    """One entry for each machine, where and as it is first named. Two ports of one name may lead to two machines."""
    merged: dict[tuple[str, int | None], Host] = {}
    for host in hosts:
        is_here = host.port is None and is_this_machine(host.name)
        key = "" if is_here else str(_as_address(host.name) or host.name.lower()), host.port
        first = merged.setdefault(key, host._replace(slots=0))
        if first.user and host.user and first.user != host.user:
            raise LaunchError(
                f"{host.name} is listed for both {first.user} and {host.user}, but the ranks of a host share memory. "
                "Give it one user."
            )
        merged[key] = first._replace(slots=first.slots + host.slots, user=first.user or host.user)
        if len(merged) > MAX_HOSTS:
            raise LaunchError(f"the host list has more than {MAX_HOSTS:,} hosts, which is the limit.")
    return list(merged.values())


def place(hosts: list[Host], size: int | None) -> list[Seating]:
    """Place `size` ranks, or one on every slot, by filling one host after the other.

    A rank's cross rank counts the earlier hosts that have a rank with the same local rank.
    """
    shares = _share_out(merge(hosts), size)
    size = sum(count for _, count in shares)
    cross_sizes = Counter(local_rank for _, count in shares for local_rank in range(count))
    cross_ranks: Counter[int] = Counter()
    seatings, first = [], 0
    for host, count in shares:
        name = socket.gethostname() if len(shares) == 1 and needs_no_login(host) else host.name
        placements = [Placement(first + n, size, n, count, cross_ranks[n], cross_sizes[n], name) for n in range(count)]
        seatings.append(Seating(host, placements))
        cross_ranks.update(range(count))
        first += count
    return seatings


def needs_no_login(host: Host) -> bool:
    """Another port or user of this machine is reached through SSH, like any other host."""
    return host.port is None and is_this_machine(host.name) and (host.user is None or host.user == _own_user())


def is_this_machine(name: str) -> bool:
    """Decided without DNS, which can take seconds for each name, and knows no alias of ~/.ssh/config."""
    name = name.lower().removesuffix(".")
    return name in _own_names() or _is_own_address(name)


def is_loopback_name(name: str) -> bool:
    address = _as_address(name)
    return name == "localhost" if address is None else address.is_loopback


def _share_out(hosts: list[Host], size: int | None) -> list[tuple[Host, int]]:
    if not (slots := sum(host.slots for host in hosts)):
        raise LaunchError("the hosts have no slots. Give one some, as in -H localhost:2.")
    left = size or slots
    if left > slots:
        raise LaunchError(
            f"-np asks for {left} ranks, but the host list has only {slots} slot{'s' * (slots > 1)}. "
            f"Lower -np, or give more slots, as in -H {_as_entry(hosts[0].name, hosts[0].slots + left - slots)}"
            f"{',...' if len(hosts) > 1 else '.'}"
        )
    if left > MAX_RANKS:
        raise LaunchError(
            f"the job would have {left:,} ranks, and the limit is {MAX_RANKS:,}. Check -np and the slots."
        )
    shares = []
    for host in hosts:
        count = min(host.slots, left)
        if count > MAX_RANKS_ON_A_HOST:
            raise LaunchError(
                f"{host.name} would get {count:,} ranks, and the limit is {MAX_RANKS_ON_A_HOST:,} a host. "
                "Check -np and the slots: the number in HOST:N counts slots, and is not a port."
            )
        if count:
            shares.append((host, count))
        left -= count
    return shares


def _as_entry(name: str, slots: int) -> str:
    return f"[{name}]:{slots}" if ":" in name else f"{name}:{slots}"


def _as_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_own_address(name: str) -> bool:
    address = _as_address(name)
    return address is not None and (address.is_loopback or str(address) in _own_ips())


@functools.cache
def _own_ips() -> set[str]:
    return {address.ip for address in own_addresses()}


@functools.cache
def _own_names() -> set[str]:
    hostname = socket.gethostname().lower()
    short = hostname.partition(".")[0]
    names = {"localhost", "localhost.localdomain", hostname, short}
    for address, *aliases in _rows("/etc/hosts"):
        if _is_own_address(address) and not _OF_A_LOCAL_NODE.match(address):
            names.update(aliases)
    for keyword, *domains in _rows("/etc/resolv.conf"):
        if keyword in ("domain", "search") and domains and hostname == short:
            names.add(f"{short}.{domains[0]}")  # Further domains may each have a machine of our name.
    return names


def _rows(path: str) -> list[list[str]]:
    try:
        lines = Path(path).read_text(errors="replace").lower().splitlines()
    except OSError:
        return []
    return [words for line in lines if (words := line.partition("#")[0].split())]


def _own_user() -> str | None:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # A container may run under a number that has no name.
        return None
