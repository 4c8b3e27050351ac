"""Collectives on one of torch's process groups, whichever library is behind it."""

import contextlib
import ctypes
import inspect
import os
import time
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halay._transport.gloo_workers import GlooWorkers, list_threads

# Halay learns of a lost peer by itself, and a rank may rightly keep the others waiting for any time.
NO_TIMEOUT = timedelta(days=365)
_UNUSED_TAG = 0x4A1A
_ABORT_SECONDS = 1.0

_groups: "weakref.WeakSet[TorchGroup]" = weakref.WeakSet()


class TorchGroup:
    """Each call starts an operation on contiguous vectors and returns its `Work`. Sizes are in elements."""

    def __init__(self, backend: Any, workers: GlooWorkers | None = None) -> None:
        self._backend = backend
        self._is_gloo = isinstance(backend, getattr(dist, "ProcessGroupGloo", ()))
        self._workers = workers
        # Whether `abort` may have ended an operation without an error.
        self.has_cut_short = False
        self._in_gloo: list[dist.Work] = []
        _groups.add(self)

    def allreduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> dist.Work:
        options = dist.AllreduceOptions()
        options.reduceOp = op
        return self._start("allreduce", [tensor], options)

    def broadcast(self, tensor: Tensor, root: int) -> dist.Work:
        options = dist.BroadcastOptions()
        options.rootRank = root
        return self._start("broadcast", [tensor], options)

    def allgather(self, source: Tensor, target: Tensor) -> dist.Work:
        """Every member gives the same number of elements."""
        return self._start("allgather", [list(target.view(-1, len(source)))], [source])

    def allgather_into(self, source: Tensor, target: Tensor) -> dist.Work:
        """As `allgather`, which on NCCL would go through a buffer of its own."""
        options = torch._C._distributed_c10d.AllgatherOptions()
        if name := self._spelling("all_gather_single", "_allgather_base"):
            return self._start(name, target, source, options)
        return self._start("allgather", [list(target.view(-1, len(source)))], [source], options)

    def reducescatter(self, source: Tensor, target: Tensor, op: Any) -> dist.Work:
        """Every member gets the same number of elements."""
        options = dist.ReduceScatterOptions()
        options.reduceOp = op
        if name := self._spelling("reduce_scatter_single", "_reduce_scatter_base"):
            return self._start(name, target, source, options)
        return self._start("reduce_scatter", [target], [list(source.view(-1, len(target)))], options)

    def alltoall(self, source: Tensor, sent: Sequence[int], target: Tensor, received: Sequence[int]) -> dist.Work:
        name = self._spelling("alltoall_base", "all_to_all_single") or "alltoall_base"
        return self._start(name, target, source, list(received), list(sent), dist.AllToAllOptions())

    def shut_down(self) -> None:
        """Once nothing is pending. Unlike `abort`, it lets what this member has sent reach the others."""
        if name := self._spelling("shutdown", "abort"):
            getattr(self._backend, name)()

    def abort(self) -> None:
        """End the operations that are pending here. The group is of no use afterwards."""
        if not self._is_gloo:
            if name := self._spelling("abort", "shutdown"):
                getattr(self._backend, name)()
            return
        # Gloo's abort() does nothing, but a receive that times out closes its connections.
        for peer in range(self._backend.size()):
            if peer != self._backend.rank():
                with contextlib.suppress(RuntimeError):
                    landing = torch.empty(1, device="cpu")
                    self._backend.recv([landing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        deadline = time.monotonic() + _ABORT_SECONDS
        while self._unfinished() and time.monotonic() < deadline:
            time.sleep(0.001)
            if self._workers is not None:
                self.has_cut_short = True
                self._workers.interrupt()
        if self._unfinished():  # Freeing the group would wait for them.
            _keep_for_good(self)

    def _unfinished(self) -> list[dist.Work]:
        return [work for work in self._in_gloo if not work.is_completed()]

    def _spelling(self, *names: str) -> str | None:
        """The first that the back end has. One that is written in Python inherits them all, but only its own work."""
        kind = type(self._backend)
        is_in_python = issubclass(kind, dist.ProcessGroup) and inspect.isfunction(kind.allreduce)
        for name in names:
            if hasattr(self._backend, name) and (not is_in_python or inspect.isfunction(getattr(kind, name, None))):
                return name
        return None

    def _start(self, operation: str, *arguments: object) -> dist.Work:
        work: dist.Work = getattr(self._backend, operation)(*arguments)
        if self._is_gloo:
            self._in_gloo = [*self._unfinished(), work]
        return work


def connect_gloo(store: Any, member: int, size: int, address: str) -> TorchGroup:
    """Blocks until every member has connected. `address` is this host's, as the others reach it."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = NO_TIMEOUT
    # Connecting on first use would need the store later, so the user's wish for it is overruled where torch has it.
    eagerly = {"lazy_init": False} if "lazy_init" in gloo.create_device.__doc__ else {}
    options._devices = [gloo.create_device(hostname=address, **eagerly)]
    earlier = list_threads()
    backend = gloo(store, member, size, options)
    return TorchGroup(backend, GlooWorkers(list_threads() - earlier, options._threads))


def _keep_for_good(group: TorchGroup) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))


def _keep_all() -> None:
    """Freeing a group in a forked child would wait for threads that aren't there, and close the parent's sockets."""
    for group in _groups:
        _keep_for_good(group)


os.register_at_fork(after_in_child=_keep_all)
