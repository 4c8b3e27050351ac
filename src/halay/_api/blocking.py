"""The blocking collectives, beneath their public signatures."""

from collections.abc import Sequence
from typing import Any, Generic, cast

from halay._api import calls
from halay._api.adapter import QuickAdapter, T
from halay._api.shortcuts import ALLREDUCE, ALLREDUCE_IN_PLACE, shortcut_for
from halay._request import Memory
from halay._runtime.process_sets import ProcessSet, engine_of


class Blocking(Generic[T]):
    """A framework with gradients overrides the out-of-place calls, to record them."""

    def __init__(self, adapter: QuickAdapter[T]) -> None:
        self.adapter = adapter
        self.shortcut = shortcut_for(adapter)

    def allreduce_one(
        self,
        tensor: T,
        in_place: bool,
        name: str | None,
        op: int,
        prescale: float,
        postscale: float,
        process_set: ProcessSet,
    ) -> T:
        """It records no gradient."""
        way = ALLREDUCE_IN_PLACE if in_place else ALLREDUCE
        output = self.shortcut(engine_of(process_set), process_set, way, tensor, name, op, prescale, postscale)
        if output is not None:
            return output
        return calls.allreduce(self.adapter, [tensor], in_place, name, op, prescale, postscale, process_set).run()[0]

    def allreduce(
        self,
        tensors: Sequence[T],
        name: str | None,
        op: int,
        prescale: float,
        postscale: float,
        process_set: ProcessSet,
    ) -> list[T]:
        return calls.allreduce(self.adapter, tensors, False, name, op, prescale, postscale, process_set).run()

    def reducescatter(
        self,
        tensors: Sequence[T],
        name: str | None,
        op: int,
        prescale: float,
        postscale: float,
        process_set: ProcessSet,
    ) -> list[T]:
        return calls.reducescatter(self.adapter, tensors, name, op, prescale, postscale, process_set).run()

    def allgather(self, tensors: Sequence[T], name: str | None, process_set: ProcessSet) -> list[T]:
        return calls.allgather(self.adapter, tensors, name, process_set).run()[0]

    def broadcast(self, tensor: T, root_rank: int, name: str | None, process_set: ProcessSet) -> T:
        return calls.broadcast(self.adapter, [tensor], False, name, root_rank, process_set).run()[0]

    def alltoall(self, tensor: T, splits: Any, name: str | None, process_set: ProcessSet) -> tuple[T, list[int]]:
        return calls.alltoall(self.adapter, tensor, splits, name, process_set).run()

    def gather(self, tensor: T, root_rank: int, name: str | None, process_set: ProcessSet) -> T:
        return calls.gather(self.adapter, tensor, root_rank, name, process_set).run()[0]

    def scatter(self, tensor: T, root_rank: int, splits: Any, name: str | None, process_set: ProcessSet) -> T:
        return calls.scatter(self.adapter, tensor, root_rank, splits, name, process_set).run()[0]

    def reduce(self, tensor: T, root_rank: int, op: int, name: str | None, process_set: ProcessSet) -> T:
        return calls.reduce(self.adapter, tensor, root_rank, op, name, process_set).run()[0]

    def in_host_memory(self, tensor: T, writable: bool) -> tuple[T, Memory]:
        """For a message: the tensor or a copy, and where that lies. A framework with devices overrides it."""
        if (address := self.adapter.address(tensor, writable)) is None:
            tensor = self.adapter.stage(tensor)
            address = self.adapter.address(tensor)
        return tensor, cast(Memory, address)


class Group(Generic[T]):
    """Some of a binding's public calls, which are its methods.

    Scripts copy and pickle them as they would functions. So it goes by its name in the binding: `_` and its class's.
    """

    def __init__(self, blocking: Blocking[T], binding: str) -> None:
        self.__module__ = binding
        self._blocking = blocking
        self._adapter = blocking.adapter
        self._shortcut = blocking.shortcut

    def __reduce__(self) -> str:
        return f"_{type(self).__name__.lower()}"
