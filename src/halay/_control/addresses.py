"""The addresses of this host, and which of a job's addresses are worth trying."""

import contextlib
import ctypes
import ipaddress
import os
import socket
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

# A host that has more is unusual, and its card must fit in a control message.
MAX_ADDRESSES = 64
_IS_UP_AND_RUNNING = 0x41
# For each family: where the address lies in its sockaddr, and its length.
_SOCKADDR = {socket.AF_INET: (4, 4), socket.AF_INET6: (8, 16)}


class Address(NamedTuple):
    interface: str
    ip: str
    subnet: str
    megabits: int = 0  # 0 if the driver doesn't say.
    is_hardware: bool = False

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.ip

    @property
    def is_loopback(self) -> bool:
        return self.ip == "::1" or self.ip.startswith("127.")


class _Entry(ctypes.Structure):
    """The beginning of `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
        ("mask", ctypes.c_void_p),
    )


def own_addresses(interfaces: Sequence[str] = ()) -> list[Address]:
    """Those of the named interfaces, or of all that are up. Nothing is sent to find them."""
    everything = list(_list_addresses())
    wanted = [address for address in everything if not interfaces or address.interface in interfaces]
    if interfaces and not wanted:
        known = ", ".join(dict.fromkeys(address.interface for address in everything))
        raise ValueError(
            f"{socket.gethostname()} has no working interface named {' or '.join(interfaces)}. It has {known}. "
            "Leave out --network-interface and HOROVOD_GLOO_IFACE to have one found, or list a name for each host."
        )
    return sorted(wanted, key=lambda address: address.is_ipv6)[:MAX_ADDRESSES]


def network_identity() -> str:
    """Equal for processes that share their interfaces, and so their loopback."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()


def rank_candidates(hosts: Sequence[tuple[str, Sequence[Address]]]) -> list[list[Address]]:
    """From each host's network identity and addresses: those at which the others may reach it, the best first.

    An address that two machines have, as Docker's bridge does, leads nowhere. The best of the rest is on a network
    card and not a tunnel, whose stated speed is made up; then on the subnet that most hosts share; then the fastest.
    """
    holders: dict[str, set[str]] = defaultdict(set)
    for identity, addresses in hosts:
        for address in addresses:
            holders[address.ip].add(identity)
    is_one_machine = len({identity for identity, _ in hosts}) == 1
    usable = [
        [a for a in addresses if a.is_loopback == is_one_machine and len(holders[a.ip]) == 1] or list(addresses)
        for _, addresses in hosts
    ]
    sharers = Counter(subnet for addresses in usable for subnet in {address.subnet for address in addresses})
    return [
        sorted(each, key=lambda a: (not a.is_hardware, -sharers[a.subnet], -a.megabits, a.is_ipv6, a.subnet))
        for each in usable
    ]


def _list_addresses() -> Iterator[Address]:
    libc = ctypes.CDLL(None, use_errno=True)
    first = ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        raise OSError(ctypes.get_errno(), "cannot list this host's network interfaces")
    try:
        place = first.value
        while place:
            entry = _Entry.from_address(place)
            place = entry.next
            family = ctypes.c_ushort.from_address(entry.address).value if entry.address and entry.mask else 0
            if family not in _SOCKADDR or entry.flags & _IS_UP_AND_RUNNING != _IS_UP_AND_RUNNING:
                continue
            offset, length = _SOCKADDR[socket.AddressFamily(family)]
            ip = ipaddress.ip_address(ctypes.string_at(entry.address + offset, length))
            prefix = int.from_bytes(ctypes.string_at(entry.mask + offset, length)).bit_count()
            if ip.version == 4 or not ip.is_link_local:  # That would need the other side's name for the link.
                name = os.fsdecode(entry.name)
                subnet = ipaddress.ip_network((ip, prefix), strict=False)
                folder = Path("/sys/class/net", name.partition(":")[0])
                yield Address(name, str(ip), str(subnet), _megabits(folder), is_hardware(folder))
    finally:
        libc.freeifaddrs(first)


def is_hardware(interface: Path) -> bool:
    """From its folder in sysfs: whether it is a card, or a bond, bridge or VLAN on one."""
    if os.path.exists(interface / "device"):
        return True
    with contextlib.suppress(OSError):
        if "DEVTYPE=vxlan" not in (interface / "uevent").read_text():
            return any(map(is_hardware, interface.glob("lower_*")))
    return False


def _megabits(interface: Path) -> int:
    try:
        return max(0, int((interface / "speed").read_text()))
    except (OSError, ValueError):
        return 0
