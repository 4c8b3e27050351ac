"""Carries out the calls of one group, at once or behind a `Work`."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from halay._config import usable_cores
from halay._engine.engine import Engine
from halay._engine.operation import Operation
from halay._errors import HorovodInternalError, MismatchError
from halay._request import Kind, Request, TensorSpec
from halay._runtime.group import Group
from halay._transport.interface import Cause
from halay.torch._c10d.buffers import Buffers
from halay.torch._c10d.relief import Relief
from halay.torch._c10d.requests import Setting
from halay.torch._c10d.work import Work, callbacks, finished
from halay.torch._compat import after_backward, is_outermost_backward
from halay.torch._tensors import adapter

# For every blocking call. torch only waits for it, and a new one would cost as much as a small call does.
_DONE = finished(())
_NO_TIME = timedelta(0)


class _SendWork(Work):
    """A wait with a time-out leaves the moving to the courier's thread, which must know that this rank is blocked."""

    while_blocked: Callable[[], contextlib.AbstractContextManager[None]]

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        if not timeout:
            return super().wait()
        with self.while_blocked():
            return super().wait(timeout)


class Caller:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._engine = group.engine
        self._cores = usable_cores()
        self._relief = Relief()
        # Inside a coalescing block: the calls that it has started.
        self.batch: list[Work] | None = None

    def collective(
        self, function: str, options: Any, results: Sequence[Tensor], prepare: Callable[..., Request], *arguments: Any
    ) -> Work:
        """`prepare` is called with a `Setting` and `arguments`."""
        engine, buffers = self._usable_engine(), Buffers()
        try:
            request = prepare(Setting(function, engine, buffers), *arguments)
        except Exception as error:
            engine.refuse(Kind.BARRIER, None, f"{type(error).__name__}: {error}", function)
            raise
        limit = options.timeout  # Negative unless it is set.
        if not getattr(options, "asyncOp", True) and limit <= _NO_TIME:
            request.owner = buffers
            if request.signature.kind is Kind.ALLREDUCE and buffers.device is None:
                engine.allreduce(request.signature, None, request.sources, request.targets, buffers)
            else:
                engine.run(request)
            _put_results(request, buffers)
            return _DONE

        request.owner = buffers.hold()
        work = Work(results, self._relief, buffers.device, limit)

        def finish(operation: Operation) -> None:
            engine.wait(operation)
            _put_results(request, buffers)

        def end(operation: Operation) -> None:
            operation.on_done = None  # A cycle would keep the tensors alive.
            work.end(functools.partial(finish, operation))

        # If backward() itself called the group's method, this is DDP's reducer, which waits when backward() ends.
        is_bucket = request.signature.kind is Kind.ALLREDUCE and is_outermost_backward(sys._getframe(1).f_back)
        is_deferred = is_bucket and buffers.device is None and not self._can_overlap()
        self._begin(work, engine.submit(request, end, is_deferred=is_deferred), engine.wait, end)
        if is_deferred:
            after_backward(functools.partial(_complete, work))
        return work

    def send(self, tensor: Tensor, member: int, tag: int) -> Work:
        return self._deliver(self._usable_engine().courier.send, tensor, member, tag, is_written=False)

    def receive(self, tensor: Tensor, member: int | None, tag: int) -> Work:
        return self._deliver(self._usable_engine().courier.receive, tensor, member, tag, is_written=True)

    def drain(self) -> None:
        """Wait for the collectives in flight, as the other ranks may need this one's part in them."""
        for operation in self._engine.unfinished():
            if operation.announcement.refusal is None:
                with contextlib.suppress(HorovodInternalError):
                    self._engine.wait(operation)

    def close(self) -> None:
        self._group.close(Cause.SHUT_DOWN)
        self._relief.close()

    def _deliver(
        self, start: Callable[..., Any], tensor: Tensor, member: int | None, tag: int, is_written: bool
    ) -> Work:
        courier, buffers, size = self._engine.courier, Buffers(), len(self._engine.members)
        if member is not None and not 0 <= member < size:
            raise ValueError(f"The peer is rank {member} of the group, which has only ranks 0 to {size - 1}.")
        memory = buffers.in_host_memory(tensor, is_written)
        spec = TensorSpec(*adapter.describe(tensor.dtype), tuple(tensor.shape))
        work = (Work if is_written else _SendWork)([tensor], self._relief, None)

        def finish(delivery: Any) -> None:
            courier.wait(delivery)
            work.source = delivery.member
            buffers.copy_back()

        def end(delivery: Any) -> None:
            work.end(functools.partial(finish, delivery))

        delivery = start(member, tag, spec, memory, buffers.hold(), end)
        if isinstance(work, _SendWork):
            work.while_blocked = functools.partial(courier.blocked_in, delivery)
        return self._begin(work, delivery, courier.wait, end)

    def _begin(self, work: Work, pending: Any, wait: Callable[[Any], object], end: Callable[[Any], None]) -> Work:
        def drive() -> None:
            try:
                wait(pending)
            finally:
                if pending.is_done:
                    end(pending)

        work.begin(pending, drive)
        if self.batch is not None:
            self.batch.append(work)
        if callbacks.are_running and isinstance(pending, Operation):
            with contextlib.suppress(HorovodInternalError):  # The work has it.
                drive()
        return work

    def _can_overlap(self) -> bool:
        """In shared memory a call is all computing. With no core to spare, a thread for it only gets in the way."""
        members = self._engine.members
        return members.spans_hosts or len(members) * torch.get_num_threads() < self._cores

    def _usable_engine(self) -> Engine:
        if self._group.is_forked:
            raise RuntimeError(
                "This process was forked after the process group was made, as a data loader's workers are. "
                "Only the rank itself can use the group."
            )
        return self._engine


def _complete(work: Work) -> None:
    with contextlib.suppress(HorovodInternalError):  # Its future has it.
        work.wait()


def _put_results(request: Request, buffers: Buffers) -> None:
    if request.misfit:
        raise MismatchError(f"{request.signature.call.partition('(')[0]}: {request.misfit}.")
    buffers.copy_back()
