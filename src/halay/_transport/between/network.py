"""What the hosts' leaders need from the library that moves their data."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

Buffer: TypeAlias = NDArray[Any]
# Waits for an operation for at most the given seconds, and says whether it is done. Raises NetworkError.
Pending: TypeAlias = Callable[[float], bool]


class NetworkError(RuntimeError):
    """An operation failed, most likely because a host is gone. `host` is one that could not be connected to."""

    def __init__(self, text: str, host: int | None = None) -> None:
        super().__init__(text)
        self.host = host


class Network(Protocol):
    """Each call starts an operation on vectors of bytes. All leaders start the same ones in the same order."""

    def sum(self, values: Buffer) -> Pending | None:
        """In place, of float32 or float64, with the same bits on all leaders. None if the library leaves it to us."""

    def broadcast(self, data: Buffer, root: int) -> Pending:
        """Of at most a GiB."""

    def allgather(self, source: Buffer, target: Buffer) -> Pending:
        """Of equal parts, and at most a GiB in all."""

    def alltoall(self, source: Buffer, sent: Sequence[int], target: Buffer, received: Sequence[int]) -> Pending: ...

    def find_silent_host(self) -> int | None:
        """One whose link to this host is cut. Another thread calls it, often."""

    def close(self) -> None:
        """Operations may still be pending."""
