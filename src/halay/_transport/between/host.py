"""A process set's members by host, and the part of the set that is on this one."""

import enum
import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from halay import _native
from halay._request import LAYOUT
from halay._transport import shared_memory
from halay._transport.between.network import Buffer
from halay._transport.interface import Cause, Fault

# For the index of a member on its own host.
LEADER = 0


class Phase(enum.Enum):
    IDLE = enum.auto()
    LISTENING = enum.auto()
    OPENING = enum.auto()  # In a call, and waiting for this host's members to make it too.
    RUNNING = enum.auto()


class Host:
    def __init__(self, channel: _native.Channel, number: int, members: Sequence[int], me: int) -> None:
        self.channel = channel
        self.number = number
        self.members = members
        self.me = me
        self.is_leader = me == members[LEADER]
        # These are read by the alarms' thread.
        self.phase = Phase.IDLE
        self.finished_calls = 0
        # A connection has failed, so the current call will not finish.
        self.is_broken = False
        # The leader whose connection this one has been waiting on for a while.
        self.awaited_leader: int | None = None

    def learn(self, members_by_host: Sequence[Sequence[int]]) -> None:
        self.members_by_host = members_by_host
        # All members, host after host: the order in which leaders hold their data.
        self.order = [member for members in members_by_host for member in members]
        self.sizes = tuple(map(len, members_by_host))
        self.starts = list(itertools.accumulate(self.sizes, initial=0))

    def totals(self, amounts: Sequence[int]) -> list[int]:
        """From an amount for each member, the sum for each host."""
        return [sum(amounts[member] for member in members) for members in self.members_by_host]

    def announce(self, text: bytes) -> bytes:
        """Every member of this host calls it, and gets the leader's text."""
        return self.channel.exchange(text if self.is_leader else b"")[LEADER]

    def gather(self, source: Any, shares: Sequence[int], data: Buffer) -> None:
        """Bring a share from each member of this host into the leader's `data`."""
        self.channel.allgather(source, _native.address_of(data) if self.is_leader else None, shares)

    def scatter(self, data: Buffer, shares: Sequence[int], target: Any) -> None:
        me, nothing = self.members.index(self.me), [0] * len(shares)
        sent = shares if self.is_leader else nothing
        self.channel.alltoall(_native.address_of(data), sent, target, [shares[me], *nothing[1:]], max(shares))

    def copy(self, sizes: Sequence[int], sources: Sequence[Any], targets: Sequence[Any]) -> None:
        self.alone.broadcast(plain_layouts(sizes), sources, targets, LEADER)

    @cached_property
    def alone(self) -> _native.Channel:
        """A channel of this member only, for the core's scaling and strided copies."""
        return shared_memory.attach_alone()

    def close(self) -> None:
        self.channel.close()
        if "alone" in vars(self):
            self.alone.close()

    def late_members(self) -> list[int]:
        """Those of this host. One that is idle is late for the next call."""
        return [self.members[index] for index in self.channel.late_members(self.phase is Phase.IDLE)]

    # The channel knows its members by their index on this host. A culprit from anywhere is stored above those.
    def fail(self, cause: Cause, culprit: int) -> None:
        self.channel.abort(cause, len(self.members) + culprit)

    def translate(self, cause: int, culprit: int) -> tuple[int, int]:
        return cause, self.members[culprit] if culprit < len(self.members) else culprit - len(self.members)

    def fault(self) -> tuple[int, int] | None:
        fault = self.channel.fault()
        return fault and self.translate(*fault)

    def raise_any_fault(self) -> None:
        """As the channel's own calls would."""
        if fault := self.channel.fault():
            raise Fault(*fault)


def plain_layouts(sizes: Sequence[int]) -> bytes:
    return b"".join([LAYOUT.pack(size, 0, 0, 1, 1) for size in sizes])


def skip(address: Any, count: int) -> Any:
    """The address of what follows a tensor's first `count` bytes."""
    if address is None or not count:
        return address
    return address + count if isinstance(address, int) else (address, count)
