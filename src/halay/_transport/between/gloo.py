"""The network that needs nothing but TCP: the Gloo inside PyTorch."""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from halay._transport.between.network import Buffer, NetworkError, Pending
from halay._transport.store import build_with_store
from halay._transport.torch_group import Group, connect_gloo


class Gloo:
    def __init__(self, host: int, hosts: int, address: str, exchange: Callable[[bytes], Sequence[bytes]]) -> None:
        group, self._store = build_with_store(lambda store: connect_gloo(store, host, hosts, address), exchange)
        self._groups = [group]

    def sum(self, values: Buffer) -> Pending:
        return self._start(Group.allreduce, torch.from_numpy(values))

    def broadcast(self, data: Buffer, root: int) -> Pending:
        return self._start(Group.broadcast, torch.from_numpy(data), root)

    def allgather(self, source: Buffer, target: Buffer) -> Pending:
        return self._start(Group.allgather, torch.from_numpy(source), torch.from_numpy(target))

    def alltoall(self, source: Buffer, sent: Sequence[int], target: Buffer, received: Sequence[int]) -> Pending:
        return self._start(Group.alltoall, torch.from_numpy(source), sent, torch.from_numpy(target), received)

    def close(self) -> None:
        while self._groups:
            self._groups.pop().abort()

    def _start(self, operation: Callable[..., dist.Work], *arguments: object) -> Pending:
        for group in self._groups:
            return functools.partial(_wait, operation(group, *arguments))
        raise NetworkError("Gloo is closed")


def _wait(work: dist.Work, seconds: float) -> bool:
    try:
        return work.wait(timedelta(seconds=seconds))
    except RuntimeError:  # A time-out looks like any other error.
        if not work.is_completed():
            return False
    try:
        return work.wait()
    except RuntimeError as error:
        raise NetworkError(f"Gloo failed: {error}") from None
