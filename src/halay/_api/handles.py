"""A prepared call, and the handle of one that was started."""

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from halay._engine.engine import Engine
from halay._engine.messages.delivery import Delivery
from halay._engine.operation import Operation
from halay._request import Kind, ReduceOp, Request
from halay._runtime.current import refuse_if_forked

R = TypeVar("R")
S = TypeVar("S")
Started = TypeVar("Started", Operation, Delivery)


class Call(Generic[R]):
    __slots__ = ("engine", "finish", "hold", "request")

    def __init__(self, engine: Engine, request: Request, finish: Callable[[], R], hold: Callable[[], object]) -> None:
        self.engine = engine
        self.request = request
        self.finish = finish
        self.hold = hold

    def then(self, transform: Callable[[R], S]) -> "Call[S]":
        return Call(self.engine, self.request, lambda: transform(self.finish()), self.hold)

    def run(self) -> R:
        request, signature = self.request, self.request.signature
        if signature.kind is Kind.ALLREDUCE and not signature.devices and signature.op is not ReduceOp.Adasum:
            self.engine.allreduce(signature, request.name, request.sources, request.targets, request.owner)
        else:
            self.engine.run(request)
        return self.finish()

    def start(self) -> "Handle[R]":
        self.request.owner = self.hold()
        return Handle(self.engine.submit(self.request), self.engine.poll, self.engine.wait, self.finish)

    def start_with(self, on_done: Callable[[Callable[[], R]], None]) -> None:
        """`on_done` is called, from any thread, with a function that returns the result or raises the error."""

        def result(operation: Operation) -> R:
            self.engine.wait(operation)
            return self.finish()

        self.request.owner = self.hold()
        self.engine.submit(self.request, lambda operation: on_done(functools.partial(result, operation)))


class Handle(Generic[R]):
    """An asynchronous call. Pass it to `poll()` or `synchronize()`; calling it is the same as the latter."""

    __slots__ = ("_finish", "_operation", "_poll", "_result", "_wait")
    _result: R

    def __init__(
        self,
        operation: Started,
        poll: Callable[[Started], bool],
        wait: Callable[[Started], object],
        finish: Callable[[], R],
    ) -> None:
        self._operation: Operation | Delivery = operation
        self._poll: Callable[[Any], bool] = poll
        self._wait: Callable[[Any], object] = wait
        self._finish: Callable[[], R] | None = finish

    def __call__(self) -> R:
        refuse_if_forked()
        self._wait(self._operation)
        if self._finish is not None:
            self._result = self._finish()
            self._finish = None
        return self._result

    def __repr__(self) -> str:
        return f"<handle of {self._operation}>"


def poll(handle: Handle[R]) -> bool:
    """Whether the call has ended, so that `synchronize()` would not block."""
    _check(handle)
    refuse_if_forked()
    if not handle._poll(handle._operation):
        return False
    if handle._operation.error is None:
        handle()  # A script may now read the tensor of an in-place call, so a staged result must be in it.
    return True


def synchronize(handle: Handle[R]) -> R:
    """Wait for an asynchronous call, and return its result or raise its error."""
    _check(handle)
    return handle()


def _check(handle: object) -> None:
    if not isinstance(handle, Handle):
        raise ValueError(f"{handle!r} is not a handle. Pass what an asynchronous call returned.")
