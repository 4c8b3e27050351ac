"""The network that brings a site's own fabric: MPI, through mpi4py."""

import functools
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

from halay._transport import mpi_library
from halay._transport.between.network import Buffer, NetworkError, Pending

# Before MPI 4, a count is a C int.
_MOST_BYTES = 1 << 30


class Mpi:
    def __init__(self, communicator: Any) -> None:
        """Takes over a communicator of the leaders."""
        self._mpi = mpi_library.load()
        self._communicator = communicator
        # MPI may write to an operation's buffers until it ends, and it has no way to cancel a collective.
        self._unfinished: dict[int, tuple[list[Any], Sequence[Buffer]]] = {}

    def sum(self, values: Buffer) -> None:
        """MPI's blocking allreduce cannot be interrupted, and Open MPI's other one takes up to twice our time."""

    def broadcast(self, data: Buffer, root: int) -> Pending:
        return self._track([self._communicator.Ibcast(data, root)], data)

    def allgather(self, source: Buffer, target: Buffer) -> Pending:
        return self._track([self._communicator.Iallgather(source, target)], source, target)

    def alltoall(self, source: Buffer, sent: Sequence[int], target: Buffer, received: Sequence[int]) -> Pending:
        requests = [self._communicator.Irecv(piece, peer) for peer, piece in _pieces(target, received)]
        requests += [self._communicator.Isend(piece, peer) for peer, piece in _pieces(source, sent)]
        return self._track(requests, source, target)

    def find_silent_host(self) -> None:
        """MPI does not show its connections."""

    def close(self) -> None:
        if self._unfinished:
            mpi_library.abandon(self)
        elif not self._mpi.Is_finalized():
            self._communicator.Free()

    def _track(self, requests: list[Any], *buffers: Buffer) -> Pending:
        self._unfinished[id(requests)] = (requests, buffers)
        return functools.partial(self._wait, requests)

    def _wait(self, requests: list[Any], seconds: float) -> bool:
        # MPI's own wait cannot be interrupted, and it moves data only while it is being called.
        deadline = time.monotonic() + seconds
        try:
            while not self._mpi.Request.Testall(requests):
                if time.monotonic() > deadline:
                    return False
                os.sched_yield()
        except self._mpi.Exception as error:
            raise NetworkError(f"MPI failed: {error}") from None
        del self._unfinished[id(requests)]
        return True


def _pieces(data: Buffer, shares: Sequence[int]) -> Iterator[tuple[int, Buffer]]:
    for peer, (start, end) in enumerate(itertools.pairwise(itertools.accumulate(shares, initial=0))):
        for offset in range(start, end, _MOST_BYTES):
            yield peer, data[offset : min(offset + _MOST_BYTES, end)]
