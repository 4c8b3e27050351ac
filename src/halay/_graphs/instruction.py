"""What one collective in a graph does. It is fixed when the graph is built, and stored in it."""

import enum
import functools
import json
import operator
from typing import NamedTuple

from halay._api.signatures import check_name, check_op, check_scales
from halay._request import ReduceOp
from halay._runtime import current
from halay._runtime.process_sets import ProcessSet, check_registered, global_process_set

# A SavedModel holds instructions, so later releases must read this format.
_FORMAT = 1


class Action(enum.StrEnum):
    """Each takes tensors and gives as many, except where it says otherwise."""

    ALLREDUCE = enum.auto()
    REDUCESCATTER = enum.auto()
    BROADCAST = enum.auto()
    # Gives one more: an int32 table of the rows that each member gave, with a row for each tensor.
    ALLGATHER = enum.auto()
    # Takes a tensor and int32 splits, which may be empty. Gives a tensor and the int32 splits received.
    ALLTOALL = enum.auto()
    # These take nothing and give an int32. The last two ask about the process set whose id is `root`.
    BARRIER = enum.auto()
    JOIN = enum.auto()
    RANK = enum.auto()
    LOCAL_RANK = enum.auto()
    LOCAL_SIZE = enum.auto()
    SIZE = enum.auto()
    INCLUDED = enum.auto()


class Instruction(NamedTuple):
    action: Action
    name: str | None = None
    # Those of the process set, or None for the global one. An id could come to mean another set.
    ranks: tuple[int, ...] | None = None
    op: int = ReduceOp.Sum
    prescale: float = 1.0
    postscale: float = 1.0
    root: int = 0
    # One for each tensor, if they have names.
    names: tuple[str, ...] = ()
    # The positions of the inputs that stay on their device. A ticket takes the place of each.
    lent: tuple[int, ...] = ()
    # This rank's position in the set and the set's size, if the code around the collective has them as constants.
    place: tuple[int, ...] = ()
    # For an allreduce that runs beside the computation: which bucket it is, worded to follow "rank 0 has".
    # For an allgather it may be `SPARSE_ROWS`.
    bucket: str = ""

    def encode(self) -> bytes:
        return json.dumps([_FORMAT, *self]).encode()

    def process_set(self) -> ProcessSet:
        if self.ranks is None:
            return global_process_set
        process_set = ProcessSet(self.ranks)
        process_set.process_set_id = current.require_session().find(self.ranks)
        return process_set


def instruct(
    action: Action,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    op: int = ReduceOp.Sum,
    prescale: float = 1.0,
    postscale: float = 1.0,
    root: int = 0,
    names: tuple[str, ...] = (),
) -> Instruction:
    """Check what can be checked without the tensors, so that a mistake shows where the graph is built."""
    check_name(name)
    ranks = None
    if process_set is not global_process_set:
        check_registered(process_set)
        ranks = tuple(process_set.ranks)
    scales = check_scales(prescale, postscale)
    return Instruction(action, name, ranks, check_op(op), *scales, operator.index(root), names)


@functools.lru_cache(1024)
def decode(text: bytes) -> Instruction:
    version, *fields = json.loads(text)
    if version != _FORMAT:
        raise ValueError(
            f"This graph holds a collective in format {version}, and this Halay reads format {_FORMAT}. Upgrade Halay."
        )
    action, name, ranks, op, prescale, postscale, root, names, lent, place, bucket = fields
    lists = tuple(names), tuple(lent), tuple(place)
    return Instruction(Action(action), name, ranks and tuple(ranks), op, prescale, postscale, root, *lists, bucket)
