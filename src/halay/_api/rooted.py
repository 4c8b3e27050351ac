"""The collectives in which only one rank gives or gets the whole. A binding exports an instance's methods."""

from operator import itemgetter
from typing import Any

from halay._api import calls
from halay._api.adapter import T
from halay._api.blocking import Group
from halay._api.handles import Handle
from halay._request import ReduceOp
from halay._runtime.process_sets import ProcessSet, global_process_set

_first = itemgetter(0)


class Rooted(Group[T]):
    """`root_rank` is a rank of the job, not a position in the set."""

    def gather(
        self, tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> T:
        """As `allgather` on the root. The other ranks get a tensor with no rows."""
        return self._blocking.gather(tensor, root_rank, name, process_set)

    def gather_async(
        self, tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> Handle[T]:
        """Start a `gather`."""
        return calls.gather(self._adapter, tensor, root_rank, name, process_set).then(_first).start()

    def scatter(
        self,
        tensor: T,
        root_rank: int,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Return this rank's rows of the root's tensor: `splits[i]` for the set's i-th rank, or else equal shares.

        On the other ranks `splits` is ignored, and `tensor` only gives the dtype and the shape of a row.
        """
        return self._blocking.scatter(tensor, root_rank, splits, name, process_set)

    def scatter_async(
        self,
        tensor: T,
        root_rank: int,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> Handle[T]:
        """Start a `scatter`."""
        return calls.scatter(self._adapter, tensor, root_rank, splits, name, process_set).then(_first).start()

    def reduce(
        self,
        tensor: T,
        root_rank: int,
        op: int = ReduceOp.Average,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """As `allreduce` on the root. The other ranks get a tensor with no elements."""
        return self._blocking.reduce(tensor, root_rank, op, name, process_set)

    def reduce_async(
        self,
        tensor: T,
        root_rank: int,
        op: int = ReduceOp.Average,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> Handle[T]:
        """Start a `reduce`."""
        return calls.reduce(self._adapter, tensor, root_rank, op, name, process_set).then(_first).start()
