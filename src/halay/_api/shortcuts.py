"""Teaches the native core the calls that a script repeats. See native/shortcut.h."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

from halay import _native
from halay._api import calls, signatures
from halay._api.adapter import QuickAdapter, T
from halay._api.handles import Call
from halay._engine.engine import Engine
from halay._request import Kind, Label, Payloads, ReduceOp, Signature, divide_rows
from halay._runtime.process_sets import ProcessSet, engine_of

# Plain numbers, as looking up a member of an enum would be a tenth of a small call's time.
ALLREDUCE, ALLREDUCE_IN_PLACE, BROADCAST, BROADCAST_IN_PLACE, ALLGATHER, ALLTOALL, REDUCESCATTER = range(7)

_first = itemgetter(0)


class Shortcut(Protocol[T]):
    def __call__(
        self,
        engine: Engine,
        process_set: ProcessSet,
        way: int,
        tensor: T,
        name: str | None,
        op_or_root: int,
        prescale: float,
        postscale: float,
        /,
    ) -> T | None:
        """The call's result. None if it has done nothing, and the call must go through Python."""


class Binding(NamedTuple):
    readers: Mapping[type, object]
    learn: Callable[..., "Recipe | None"]


class Recipe(NamedTuple):
    """How a call goes if every member posts the same payload."""

    signature: Signature
    digest: bytes
    layout: bytes
    payload: bytes
    shares: Sequence[int]
    root: int
    doubts: tuple[Callable[[Any], object], ...]
    allocate: Callable[[Any], object]
    # Finishes a call that has its label, after a void round (None) or with payloads that differ.
    carry_on: Callable[[Any, str | None, Label, Payloads | None], object]
    # The key of a recipe holds its address.
    dtype: Hashable


def shortcut_for(adapter: QuickAdapter[T]) -> Shortcut[T]:
    return functools.partial(_native.take_shortcut, Binding(adapter.readers(), functools.partial(_learn, adapter)))


def _learn(
    adapter: QuickAdapter[T],
    process_set: ProcessSet,
    way: int,
    tensor: T,
    op_or_root: int,
    prescale: float,
    postscale: float,
) -> Recipe | None:
    """It may raise for a bad call, but must not tell the other ranks: the call through Python does that."""
    engine, dtype, shape = engine_of(process_set), tensor.dtype, tuple(tensor.shape)
    size, forms, scales = len(engine.members), ((dtype, shape),), (float(prescale), float(postscale))
    in_place = way in (ALLREDUCE_IN_PLACE, BROADCAST_IN_PLACE)
    payload, rows, root, output = b"", [0] * size, 0, shape
    if way in (ALLREDUCE, ALLREDUCE_IN_PLACE):
        signature = signatures.for_reduction(adapter, False, op_or_root, *scales, forms)
    elif way in (BROADCAST, BROADCAST_IN_PLACE):
        root = engine.members.ranks.index(op_or_root)
        signature = signatures.for_broadcast(adapter, engine.members.ranks[root], forms, (), ())
    elif way == REDUCESCATTER:
        signature = signatures.for_reduction(adapter, True, op_or_root, *scales, forms)
        rows = divide_rows(shape[0], size)
        output = (rows[engine.me], *shape[1:])
    elif way == ALLGATHER:
        signature = signatures.for_rows(adapter, Kind.ALLGATHER, forms, "", ())
        rows, payload, output = [shape[0]] * size, calls.allgather_payload(forms), (shape[0] * size, *shape[1:])
    else:
        signature = signatures.for_rows(adapter, Kind.ALLTOALL, forms, "", ())
        rows = signatures.check_splits(None, shape[0], size)
        payload = calls.alltoall_payload(rows)
    if signature.op is ReduceOp.Adasum or type(adapter.address(tensor)) is not int:
        return None

    def prepare(tensor: T, name: str | None) -> Call[T]:
        if way in (ALLREDUCE, ALLREDUCE_IN_PLACE):
            return calls.allreduce(adapter, [tensor], in_place, name, op_or_root, *scales, process_set).then(_first)
        if way in (BROADCAST, BROADCAST_IN_PLACE):
            return calls.broadcast(adapter, [tensor], in_place, name, op_or_root, process_set).then(_first)
        if way == REDUCESCATTER:
            return calls.reducescatter(adapter, [tensor], name, op_or_root, *scales, process_set).then(_first)
        if way == ALLGATHER:
            return calls.allgather(adapter, [tensor], name, process_set).then(lambda result: result[0][0])
        return calls.alltoall(adapter, tensor, None, name, process_set).then(_first)

    def carry_on(tensor: T, name: str | None, label: Label, payloads: Payloads | None) -> T:
        try:
            call = prepare(tensor, name)
        except BaseException as error:  # The peers already count on this call.
            engine.give_up(error, signature, label)
        engine.carry_on(call.request, label, payloads)
        return call.finish()

    shares = [count * signature.tensors[0].row_bytes for count in rows]
    doubts, allocate = adapter.doubts(tensor, in_place), adapter.allocator(tensor, output)
    return Recipe(
        signature, signature.digest, signature.layouts, payload, shares, root, doubts, allocate, carry_on, dtype
    )
