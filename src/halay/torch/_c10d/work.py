"""The handles of torch.distributed's calls."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halay._engine.operation import Operation
from halay._errors import HorovodInternalError
from halay._transport.devices.streams import interface_of, record
from halay.torch._c10d.relief import Relief
from halay.torch._compat import may_chain_collectives


class _Callbacks(threading.local):
    # Whether this thread runs the callbacks of a future. It may be the one thread that makes a group progress, so a
    # call from there must not be left to that thread.
    are_running = False


callbacks = _Callbacks()


class Work(dist.Work):
    """Its maker calls `begin` once the call has started, and `end`, from any thread, once it has ended."""

    def __init__(
        self, results: Sequence[Tensor], relief: Relief, device: torch.device | None, limit: timedelta | None = None
    ) -> None:
        """`limit` is for a wait that is given no time-out."""
        super().__init__()
        self.source = -1
        self._results = list(results)
        self._relief = relief
        self._device = device
        self._limit = limit
        self._lock = threading.Lock()
        self._has_ended = threading.Event()
        self._error: Exception | None = None
        self._name: object = None
        self._outcome: torch.futures.Future[Any] | None = None
        self._future: torch.futures.Future[Any] | None = None
        # On a device: where in its work the results are ready, and the memory that it uses until then.
        self._ready: tuple[Any, object] | None = None

    def begin(self, name: object, drive: Callable[[], object]) -> None:
        """`drive` blocks until the call has ended, and calls `end`."""
        with self._lock:
            if not self._has_ended.is_set():  # Afterwards these would only keep the tensors alive.
                self._name, self._relief.drives[self] = name, drive

    def end(self, finish: Callable[[], object]) -> None:
        """`finish` raises the call's error, or puts its results in place. Only the first call does anything."""
        with self._lock:
            if self._has_ended.is_set():
                return
            try:
                finish()
                if self._device is not None:
                    self._ready = record(self._device, interface_of(self._device).current_stream(self._device)), finish
            except Exception as error:
                self._error = error
            outcome, self._outcome, self._name = self._outcome, None, None
            self._has_ended.set()
            self._relief.drives.pop(self, None)
        if outcome is not None:
            self._relief.watch(functools.partial(self._resolve, outcome))

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        if isinstance(timeout, float | int):
            timeout = timedelta(seconds=timeout)
        name, drive, limit = self._name, self._relief.drives.get(self), timeout or self._limit
        if limit and limit > timedelta(0):
            if not self._has_ended.wait(min(limit.total_seconds(), threading.TIMEOUT_MAX)):
                raise HorovodInternalError(
                    f"{name} has not finished within its time-out of {limit.total_seconds():g} s. It is still under "
                    "way, so its tensors are in use. `halay status` shows what the other ranks are doing."
                )
        elif drive is not None:
            drive()
        if self._error is not None:
            raise self._error
        self.synchronize()
        return True

    def synchronize(self) -> None:
        if self._ready is not None and self._device is not None:
            interface_of(self._device).current_stream(self._device).wait_event(self._ready[0])

    def is_completed(self) -> bool:
        return self._has_ended.is_set()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[Tensor]:
        return self._results

    def source_rank(self) -> int:
        return self.source

    _source_rank = source_rank

    def get_future(self) -> "torch.futures.Future[Any]":
        if isinstance(self._name, Operation) and may_chain_collectives(sys._getframe().f_back):
            # Its callbacks then run on this thread, as with NCCL. Otherwise their calls would race the next bucket's.
            with contextlib.suppress(HorovodInternalError):  # The future has it.
                self.wait()
        with self._lock:
            if self._future is not None:
                return self._future
            devices: list[Any] = [] if self._device is None or self._device.type == "cpu" else [self._device]
            outcome: torch.futures.Future[Any] = torch.futures.Future(devices=devices)
            # C++ takes the exception of a future that Python has set for its value, which crashes DDP's reducer.
            self._future = future = outcome.then(_value_of)
            if not (has_ended := self._has_ended.is_set()):
                self._outcome = outcome
        if has_ended:
            self._resolve(outcome)
        return future

    def _resolve(self, outcome: "torch.futures.Future[Any]") -> None:
        were_running, callbacks.are_running = callbacks.are_running, True
        try:
            if self._error is None:
                self.synchronize()
                outcome.set_result(self._results)
            else:
                # Not the error itself. Its frames lead back to the future, and no collector sees a cycle through C++.
                outcome.set_result((type(self._error), str(self._error)))
        finally:
            callbacks.are_running = were_running


class Several(dist.Work):
    """The calls of one coalescing block."""

    def __init__(self, works: Sequence[Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def get_future(self) -> "torch.futures.Future[Any]":
        every = torch.futures.collect_all([work.get_future() for work in self._works])
        return every.then(lambda done: [tensor for future in done.wait() for tensor in future.wait()])


def finished(results: Sequence[Tensor]) -> Work:
    work = Work(results, Relief(), None)
    work.end(bool)
    return work


def _value_of(future: "torch.futures.Future[Any]") -> Any:
    if isinstance(value := future.wait(), tuple):
        raise value[0](value[1])
    return value
