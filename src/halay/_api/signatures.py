"""Checks a call's arguments, and builds its signature. Results are cached, so a repeated call pays for neither."""

import dataclasses
import functools
import math
import operator
import warnings
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

from halay._api.adapter import Adapter
from halay._request import ANY_ROWS, REDUCIBLE_DTYPES, Kind, ReduceOp, Signature, TensorSpec

# A tensor's dtype and shape, as its framework gives them.
Form: TypeAlias = tuple[Hashable, tuple[int, ...]]

_CACHED = 512


def choose_op(op: int | None, average: bool | None, stacklevel: int = 3) -> int:
    if average is None:
        return ReduceOp.Average if op is None else op
    if op is not None:
        raise ValueError("The op parameter supersedes average. Please provide only one of them.")
    warnings.warn(
        "`average` is deprecated. Use op=hvd.Average or op=hvd.Sum.", DeprecationWarning, stacklevel=stacklevel
    )
    return ReduceOp.Average if average else ReduceOp.Sum


def check_op(op: int) -> ReduceOp:
    try:
        known = ReduceOp(op)
        if known > ReduceOp.Product:
            raise ValueError
    except ValueError:
        raise ValueError(f"op must be hvd.Average, Sum, Adasum, Min, Max or Product, not {op!r}.") from None
    return known


def check_name(name: object) -> None:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}. Check the order of the arguments.")
    if name is not None and not name.isascii():
        name.encode()  # Raises for a lone surrogate, which the native core could not read.


def check_scales(prescale: float, postscale: float) -> tuple[float, float]:
    if not (math.isfinite(prescale) and math.isfinite(postscale)):
        raise ValueError(f"prescale_factor and postscale_factor must be finite, not {prescale} and {postscale}.")
    return float(prescale), float(postscale)


def check_root(root_rank: int, ranks: Sequence[int]) -> int:
    root = operator.index(root_rank)
    if root not in ranks:
        raise ValueError(f"root_rank is {root}, which is not one of the process set's ranks, {list(ranks)}.")
    return root


def check_splits(splits: Any, rows: int, members: int, call: str = "alltoall") -> list[int]:
    if splits is None:
        if rows % members:
            raise ValueError(f"{call} cannot divide {rows} rows evenly among {members} ranks. Pass splits.")
        return [rows // members] * members
    try:
        counts = [operator.index(count) for count in (splits.tolist() if hasattr(splits, "tolist") else splits)]
    except TypeError:
        raise ValueError(f"{call}'s splits must be a list or vector of integers, not {splits!r}.") from None
    if not counts:
        return check_splits(None, rows, members, call)
    if len(counts) != members or min(counts) < 0 or sum(counts) > rows:
        raise ValueError(
            f"{call}'s splits are {counts}. They must be {members} counts, one for each rank, none negative, "
            f"that add up to at most the tensor's {rows} rows."
        )
    return counts


@functools.lru_cache(_CACHED)
def for_reduction(
    adapter: Adapter[Any],
    scatters: bool,
    op: int,
    prescale: float,
    postscale: float,
    forms: tuple[Form, ...],
    names: tuple[str, ...] = (),
    note: str = "",
    devices: tuple[str, ...] = (),
) -> Signature:
    kind = Kind.REDUCESCATTER if scatters else Kind.ALLREDUCE
    known_op = check_op(op)
    check_scales(prescale, postscale)
    if scatters and known_op is ReduceOp.Adasum:
        raise ValueError("Adasum combines whole tensors, so reducescatter cannot use it. Use allreduce.")
    specs = describe_tensors(adapter, forms)
    for spec in specs:
        _check_reducible(spec.dtype, known_op, is_scaled=(prescale, postscale) != (1, 1))
        if scatters:
            check_has_rows(kind.value, spec.shape)
    return Signature(kind, specs, known_op, prescale, postscale, names=names, note=note, devices=devices)


@functools.lru_cache(_CACHED)
def for_broadcast(
    adapter: Adapter[Any], root: int, forms: tuple[Form, ...], names: tuple[str, ...], devices: tuple[str, ...]
) -> Signature:
    return Signature(Kind.BROADCAST, describe_tensors(adapter, forms), root=root, names=names, devices=devices)


@functools.lru_cache(_CACHED)
def for_rows(
    adapter: Adapter[Any], kind: Kind, forms: tuple[Form, ...], note: str, devices: tuple[str, ...]
) -> Signature:
    """For allgather and alltoall, where the number of rows is each rank's own."""
    specs = describe_tensors(adapter, forms)
    for spec in specs:
        check_has_rows(kind.value, spec.shape)
    ragged = tuple(spec._replace(shape=(ANY_ROWS, *spec.shape[1:])) for spec in specs)
    return Signature(kind, ragged, note=note, devices=devices)


@functools.lru_cache(_CACHED)
def with_root(signature: Signature, call: str, root: int) -> Signature:
    """For gather, scatter and reduce, which are carried out as another kind."""
    return dataclasses.replace(signature, call=call, root=root)


@functools.lru_cache(_CACHED)
def travelling_alone(signature: Signature) -> Signature:
    """For a call that must get the same bits in every run, whichever others are ready with it."""
    return dataclasses.replace(signature, call=signature.kind.value)


def describe_tensors(adapter: Adapter[Any], forms: tuple[Form, ...]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(*adapter.describe(dtype), tuple(shape)) for dtype, shape in forms)


def check_has_rows(call: str, shape: tuple[int, ...]) -> None:
    if not shape:
        raise ValueError(f"{call} works on rows, and a 0-d tensor has none. Use tensor.reshape(1).")


def _check_reducible(dtype: str, op: ReduceOp, is_scaled: bool) -> None:
    if dtype not in REDUCIBLE_DTYPES:
        raise ValueError(f"Tensors of type {dtype} cannot be reduced. Convert them, to float32 for example.")
    if op is ReduceOp.Adasum and "float" not in dtype:
        raise ValueError(
            f"Adasum needs real floating-point tensors, not {dtype}. Convert them, to float32 for example."
        )
    if dtype == "bool" and (op is ReduceOp.Average or is_scaled):
        raise ValueError(
            "A bool tensor cannot be averaged or scaled. Use op=hvd.Max for 'any' or op=hvd.Min for 'all', "
            "or convert it to a number type."
        )
    if dtype.startswith("complex") and op in (ReduceOp.Min, ReduceOp.Max):
        raise ValueError(f"Complex numbers have no order, so op {op.name} has no meaning. Reduce their abs().")
