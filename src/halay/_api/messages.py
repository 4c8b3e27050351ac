"""Sends and receives between two ranks. A binding exports an instance's methods."""

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from halay._api.adapter import Adapter, T
from halay._api.blocking import Group
from halay._api.handles import Handle
from halay._api.operands import has_shared_elements
from halay._engine.engine import Engine
from halay._engine.messages.delivery import Delivery
from halay._request import TensorSpec
from halay._runtime.process_sets import ProcessSet, engine_of, global_process_set

R = TypeVar("R")


class Messages(Group[T]):
    def send(self, tensor: T, dst: int, tag: int = 0, process_set: ProcessSet = global_process_set) -> None:
        """Send `tensor` to the job's rank `dst`, and wait until that rank has taken it."""
        engine = engine_of(process_set)
        engine.courier.wait(self._send(engine, tensor, dst, tag))

    def send_async(
        self, tensor: T, dst: int, tag: int = 0, process_set: ProcessSet = global_process_set
    ) -> Handle[None]:
        """Start a `send`. Leave `tensor` unchanged until it has ended."""
        engine = engine_of(process_set)
        return _handle(engine, self._send(engine, tensor, dst, tag), lambda: None)

    def recv(
        self, tensor: T, src: int | None = None, tag: int = 0, process_set: ProcessSet = global_process_set
    ) -> int:
        """Fill `tensor` with the next message that has this tag, from `src` or else from any rank.

        Returns the rank that sent it. The dtype and the number of elements must be the sender's.
        """
        engine = engine_of(process_set)
        delivery, finish = self._receive(engine, tensor, src, tag)
        engine.courier.wait(delivery)
        return finish()

    def recv_async(
        self, tensor: T, src: int | None = None, tag: int = 0, process_set: ProcessSet = global_process_set
    ) -> Handle[int]:
        """Start a `recv`. Its result is the rank that sent the message."""
        engine = engine_of(process_set)
        return _handle(engine, *self._receive(engine, tensor, src, tag))

    def _send(self, engine: Engine, tensor: T, dst: int, tag: int) -> Delivery:
        member, tag = _find_member("dst", dst, engine), _check_integer("tag", tag)
        host, memory = self._blocking.in_host_memory(tensor, False)
        spec = _describe(self._adapter, host.dtype, host.shape)
        return engine.courier.send(member, tag, spec, memory, self._adapter.hold(host))

    def _receive(self, engine: Engine, tensor: T, src: int | None, tag: int) -> tuple[Delivery, Callable[[], int]]:
        member, tag = None if src is None else _find_member("src", src, engine), _check_integer("tag", tag)
        host, memory = self._blocking.in_host_memory(tensor, True)
        if has_shared_elements(memory):
            raise ValueError("Some elements of this tensor share memory, as after expand(), so recv cannot fill it.")
        spec = _describe(self._adapter, host.dtype, host.shape)
        delivery = engine.courier.receive(member, tag, spec, memory, self._adapter.hold(host))

        def finish() -> int:
            if host is not tensor:
                self._adapter.assign(tensor, host)
            assert delivery.member is not None
            return engine.members.ranks[delivery.member]

        return delivery, finish


def _handle(engine: Engine, delivery: Delivery, finish: Callable[[], R]) -> Handle[R]:
    return Handle(delivery, operator.attrgetter("is_done"), engine.courier.wait, finish)


@functools.lru_cache(512)
def _describe(adapter: Adapter[Any], dtype: Hashable, shape: tuple[int, ...]) -> TensorSpec:
    return TensorSpec(*adapter.describe(dtype), tuple(shape))


def _find_member(parameter: str, rank: int, engine: Engine) -> int:
    ranks = engine.members.ranks
    try:
        return ranks.index(_check_integer(parameter, rank))
    except ValueError:
        raise ValueError(
            f"{parameter} is {rank}, which is not one of the process set's ranks, {list(ranks)}."
        ) from None


def _check_integer(parameter: str, value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{parameter} must be an integer, not {value!r}.") from None
