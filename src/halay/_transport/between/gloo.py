"""The network that needs nothing but TCP: the Gloo inside PyTorch."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from halay._transport.between.gloo_sockets import GlooSockets
from halay._transport.between.network import Buffer, NetworkError, Pending
from halay._transport.store import BuildError, build_with_store
from halay._transport.torch_group import TorchGroup, connect_gloo


class Gloo:
    def __init__(
        self, host: int, hosts: int, ip: str, unreachable_seconds: float, exchange: Callable[[bytes], Sequence[bytes]]
    ) -> None:
        self._sockets = GlooSockets(host, hosts, unreachable_seconds)
        # An operation keeps Gloo's thread and port alive. So only this holds them, and not the traceback of an error.
        self._works: dict[int, dist.Work] = {}
        self._numbers = itertools.count()
        build = functools.partial(connect_gloo, member=host, size=hosts, address=ip)
        try:
            group, self._store = build_with_store(build, exchange, self._check_calls, self._sockets.end_connecting)
        except BuildError as error:
            raise NetworkError(
                f"Gloo could not connect: {error}", self._sockets.find_refused_call(str(error))
            ) from None
        self._groups = [group]
        self._sockets.watch()

    def sum(self, values: Buffer) -> Pending:
        return self._start(TorchGroup.allreduce, torch.from_numpy(values))

    def broadcast(self, data: Buffer, root: int) -> Pending:
        return self._start(TorchGroup.broadcast, torch.from_numpy(data), root)

    def allgather(self, source: Buffer, target: Buffer) -> Pending:
        return self._start(TorchGroup.allgather, torch.from_numpy(source), torch.from_numpy(target))

    def alltoall(self, source: Buffer, sent: Sequence[int], target: Buffer, received: Sequence[int]) -> Pending:
        return self._start(TorchGroup.alltoall, torch.from_numpy(source), sent, torch.from_numpy(target), received)

    def find_silent_host(self) -> int | None:
        return self._sockets.find_silent_host()

    def close(self) -> None:
        while self._groups:
            group = self._groups.pop()
            self._sockets.close()
            group.abort()
            self._works.clear()

    def _check_calls(self, entries: Mapping[str, bytes]) -> None:
        self._sockets.learn(entries)
        if (host := self._sockets.find_unanswered_call()) is not None:
            raise NetworkError("Gloo could not connect: no answer", host)

    def _start(self, operation: Callable[..., dist.Work], *arguments: object) -> Pending:
        number = next(self._numbers)
        try:
            self._works[number] = operation(self._groups[0], *arguments)
        except IndexError:
            raise NetworkError("Gloo is closed") from None
        return functools.partial(self._wait, number)

    def _wait(self, number: int, seconds: float) -> bool:
        outcome = _outcome(self._works.get(number), seconds)
        if isinstance(outcome, str) or not self._groups:  # close() ends an operation as if it had succeeded.
            raise NetworkError(f"Gloo failed: {outcome}" if self._groups else "Gloo is closed")
        if outcome:
            self._works.pop(number, None)
        return outcome


def _outcome(work: dist.Work | None, seconds: float) -> bool | str:
    """Whether it is done, or its error."""
    if work is None:
        return True
    try:
        return work.wait(timedelta(seconds=seconds))
    except RuntimeError:  # A time-out looks like any other error.
        if not work.is_completed():
            return False
    try:
        return work.wait()
    except RuntimeError as error:
        return str(error)
