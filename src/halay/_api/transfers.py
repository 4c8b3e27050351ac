"""The collectives that move data, with Horovod's signatures. A binding exports an instance's methods."""

from collections.abc import Iterable
from operator import itemgetter
from typing import Any

from halay._api import calls
from halay._api.adapter import T
from halay._api.blocking import Group
from halay._api.handles import Handle
from halay._api.shortcuts import ALLGATHER, ALLTOALL, BROADCAST, BROADCAST_IN_PLACE
from halay._request import Kind
from halay._runtime.process_sets import ProcessSet, engine_of, global_process_set

_first = itemgetter(0)


class Transfers(Group[T]):
    def allgather(self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set) -> T:
        """Return the ranks' tensors joined along the first dimension, which may differ between them."""
        output = self._shortcut(engine_of(process_set), process_set, ALLGATHER, tensor, name, 0, 1.0, 1.0)
        return self._blocking.allgather([tensor], name, process_set)[0] if output is None else output

    def allgather_async(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> Handle[T]:
        """Start an `allgather`."""
        return calls.allgather(self._adapter, [tensor], name, process_set).then(lambda result: result[0][0]).start()

    def grouped_allgather(
        self, tensors: Iterable[T], name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> list[T]:
        """`allgather` of several tensors in one call."""
        with calls.Preparing(Kind.ALLGATHER, name, process_set):
            listed = list(tensors)
        return self._blocking.allgather(listed, name, process_set)

    def grouped_allgather_async(
        self, tensors: Iterable[T], name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> Handle[list[T]]:
        """Start a `grouped_allgather`."""
        return calls.allgather(self._adapter, tensors, name, process_set).then(_first).start()

    def broadcast(
        self, tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> T:
        """Return a copy of the root's tensor. `root_rank` is a rank of the job, not a position in the set."""
        output = self._shortcut(engine_of(process_set), process_set, BROADCAST, tensor, name, root_rank, 1.0, 1.0)
        return self._blocking.broadcast(tensor, root_rank, name, process_set) if output is None else output

    def broadcast_(
        self, tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> T:
        """`broadcast` in place. Returns `tensor`."""
        engine = engine_of(process_set)
        if self._shortcut(engine, process_set, BROADCAST_IN_PLACE, tensor, name, root_rank, 1.0, 1.0) is not None:
            return tensor
        return calls.broadcast(self._adapter, [tensor], True, name, root_rank, process_set).run()[0]

    def broadcast_async(
        self, tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> Handle[T]:
        """Start a `broadcast`."""
        return calls.broadcast(self._adapter, [tensor], False, name, root_rank, process_set).then(_first).start()

    def broadcast_async_(
        self, tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> Handle[T]:
        """Start a `broadcast` in place."""
        return calls.broadcast(self._adapter, [tensor], True, name, root_rank, process_set).then(_first).start()

    def alltoall(
        self, tensor: T, splits: Any = None, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> T | tuple[T, T]:
        """Send `splits[i]` rows to the set's i-th rank, and return the rows received, in rank order.

        Without `splits` the rows are divided evenly. With it, the counts received are returned as well.
        """
        if splits is None:
            output = self._shortcut(engine_of(process_set), process_set, ALLTOALL, tensor, name, 0, 1.0, 1.0)
            if output is not None:
                return output
        output, received = self._blocking.alltoall(tensor, splits, name, process_set)
        return output if splits is None else (output, self._adapter.counts(received, splits))

    def alltoall_async(
        self, tensor: T, splits: Any = None, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> Handle[tuple[T, T]]:
        """Start an `alltoall`. Its result always includes the counts received."""
        call = calls.alltoall(self._adapter, tensor, splits, name, process_set)
        return call.then(lambda result: (result[0], self._adapter.counts(result[1], splits))).start()
