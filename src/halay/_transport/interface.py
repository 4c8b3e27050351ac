"""What the engine needs from a transport."""

import enum
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from halay._native import ChannelFault
from halay._request import Address, Addresses, Label

# Any call below raises this, with a `Cause` and the member behind it, once the transport has ended.
Fault = ChannelFault

# A transport calls this about every 100 ms of a wait, with the seconds waited. What it raises ends the wait.
OnWait: TypeAlias = Callable[[float], None]


class Cause(enum.IntEnum):
    """In the order of `Fault` in native/channel.h."""

    DIED = 1
    EXITED = 2
    SHUT_DOWN = 3
    INTERRUPTED = 4
    FAILED = 5
    STALLED = 6
    UNREACHABLE = 7
    FROZEN = 8


# A member that leaves for one of these reasons has not failed.
ORDERLY = (Cause.EXITED, Cause.SHUT_DOWN)


class Transport(Protocol):
    """Connects the members of one process set. One thread calls it at a time, but for the last four methods.

    Sizes are in bytes, and `layouts` come from `Signature`. All members get the same bits. In a reduction, a
    source of None adds the op's identity. A target of None drops the result.
    """

    def agree(self, digest: bytes, label: Label, payload: bytes, /) -> list[bytes] | None:
        """Open a round with one request. All payloads if every member did the same; else None, and no round."""

    def exchange(self, post: bytes, /) -> list[bytes]:
        """Take part in a round, and return every member's post."""

    def listen(self) -> bool:
        """Sleep until a peer opens a round (True) or `wake` is called."""

    def allreduce(
        self, layouts: bytes, sources: Addresses, targets: Addresses, digest: bytes = ..., label: Label = ..., /
    ) -> bool:
        """With a digest and a label it also opens a round. If that is void, it writes nothing and returns False."""

    def broadcast(self, layouts: bytes, sources: Addresses, targets: Addresses, root: int, /) -> object: ...

    def reducescatter(
        self, layout: bytes, source: Addresses, target: Addresses, shares: Sequence[int], /
    ) -> object: ...

    def allgather(self, source: Address | None, target: Address | None, shares: Sequence[int], /) -> object: ...

    def alltoall(
        self,
        source: Address | None,
        sent: Sequence[int],
        target: Address | None,
        received: Sequence[int],
        longest: int,
        /,
    ) -> object:
        """`longest` is the most that any member sends to any other."""

    def late_members(self) -> list[int]:
        """From `OnWait`: those that the current call waits for."""

    def wake(self) -> None: ...

    def fault(self) -> tuple[int, int] | None:
        """The `Cause` and the member behind it, once the transport has ended."""

    def abort(self, cause: Cause, culprit: int = ..., /) -> None:
        """End every wait, on every member, now and later. The culprit is this member, unless another is named."""

    def close(self) -> None: ...
