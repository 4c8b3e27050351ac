"""The collectives, with Horovod's signatures.

Tensors travel from the device that they are on, so `device_dense` and `device_sparse` change nothing. A name
is always used as it is given, so `ignore_name_scope` matters only to an op without one, in a session's graph.
"""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from halay._api.calls import Preparing
from halay._api.compression import Compressor, NoneCompressor
from halay._api.signatures import choose_op
from halay._graphs.instruction import Action, Instruction, instruct
from halay._request import SPARSE_ROWS, Kind, ReduceOp
from halay._runtime.process_sets import ProcessSet, global_process_set
from halay.tensorflow import _strings
from halay.tensorflow._compat import runs_unasked
from halay.tensorflow._forward import ignoring_name_scope
from halay.tensorflow._ops import apply, size_when_run


def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoneCompressor,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """Return the ranks' tensors combined element by element with `op`, which defaults to Average.

    IndexedSlices are summed or averaged by gathering their rows.
    """
    with checking(Kind.ALLREDUCE, name, process_set):
        op = choose_op(op, average)
    with ignoring_name_scope(ignore_name_scope):
        return allreduce_all([tensor], compression, op, prescale_factor, postscale_factor, name, process_set)[0]


def grouped_allreduce(
    tensors: Iterable[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoneCompressor,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    """`allreduce` of several tensors in one op. Their shapes and dtypes may differ."""
    with checking(Kind.ALLREDUCE, name, process_set):
        op = choose_op(op, average)
    with ignoring_name_scope(ignore_name_scope):
        return allreduce_all(tensors, compression, op, prescale_factor, postscale_factor, name, process_set)


def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Compressor = NoneCompressor,
    op: int = ReduceOp.Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Reduce as `allreduce` does, and return this rank's share of the rows. The first ranks take the remainder."""
    with ignoring_name_scope(ignore_name_scope):
        return _reduce(
            Action.REDUCESCATTER, [tensor], compression, op, prescale_factor, postscale_factor, name, process_set
        )[0]


def grouped_reducescatter(
    tensors: Iterable[Any],
    device_dense: str = "",
    compression: Compressor = NoneCompressor,
    op: int = ReduceOp.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Any]:
    """`reducescatter` of several tensors in one op."""
    return _reduce(Action.REDUCESCATTER, tensors, compression, op, prescale_factor, postscale_factor, None, process_set)


def allgather(
    tensor: Any, name: str | None = None, ignore_name_scope: bool = False, process_set: ProcessSet = global_process_set
) -> Any:
    """Return the ranks' tensors joined along the first dimension, which may differ between them except under XLA."""
    return grouped_allgather([tensor], name, ignore_name_scope, process_set)[0]


def grouped_allgather(
    tensors: Iterable[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """`allgather` of several tensors in one op."""
    with ignoring_name_scope(ignore_name_scope):
        return _allgather(tensors, name, process_set)


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the root's tensor. `root_rank` is a rank of the job, not a position in the set."""
    with ignoring_name_scope(ignore_name_scope):
        return broadcast_all([tensor], root_rank, name, process_set)[0]


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[i]` rows to the set's i-th rank, and return the rows received, in rank order.

    Without `splits` the rows are divided evenly. With it, the counts received are returned as well.
    """
    with checking(Kind.ALLTOALL, name, process_set):
        instruction = instruct(Action.ALLTOALL, name, process_set)
        counts = tf.convert_to_tensor([] if splits is None else splits, dtype_hint=tf.int32)
        if not counts.dtype.is_integer:
            raise ValueError(f"alltoall's splits must be integers, not {counts.dtype.name}.")
        inputs = [*_convert([tensor]), tf.cast(counts, tf.int32)]
    with ignoring_name_scope(ignore_name_scope):
        output, received = apply(instruction, inputs)
    return output if splits is None else (output, received)


def join() -> Any:
    """Say that this rank has run out of data, and wait until every rank has. Gives the last to do so."""
    return apply(Instruction(Action.JOIN), [])[0]


def barrier(process_set: ProcessSet = global_process_set) -> Any:
    """Wait until every rank of the set has called it. In a session's graph, returns the op to run."""
    (done,) = apply(instruct(Action.BARRIER, None, process_set), [])
    return None if runs_unasked() else done.op


def rank_op(name: str | None = None) -> Any:
    """`rank()` as it is when the graph runs."""
    return _ask(Action.RANK, name)


def local_rank_op(name: str | None = None) -> Any:
    """`local_rank()` as it is when the graph runs."""
    return _ask(Action.LOCAL_RANK, name)


def local_size_op(name: str | None = None) -> Any:
    """`local_size()` as it is when the graph runs."""
    return _ask(Action.LOCAL_SIZE, name)


def size_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """The size of a process set, as it is when the graph runs."""
    return _ask(Action.SIZE, name, process_set_id)


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """1 if this rank is in the process set when the graph runs, 0 if not, and below 0 if there is no such set."""
    return _ask(Action.INCLUDED, name, process_set_id)


def checking(kind: Kind, name: str | None, process_set: ProcessSet) -> contextlib.AbstractContextManager[object]:
    """Brackets a call's checks. If it runs eagerly, the other ranks are told of an error and don't wait."""
    if tf.executing_eagerly() and isinstance(process_set, ProcessSet) and process_set.included():
        return Preparing(kind, name, process_set)
    return contextlib.nullcontext()


def allreduce_all(
    tensors: Iterable[Any],
    compression: Compressor,
    op: int,
    prescale: float,
    postscale: float,
    name: str | None,
    process_set: ProcessSet,
    names: Sequence[str] = (),
    bucket: str = "",
) -> list[Any]:
    with checking(Kind.ALLREDUCE, name, process_set):
        results = list(tensors)
        sparse = [index for index, tensor in enumerate(results) if isinstance(tensor, tf.IndexedSlices)]
        if sparse and op not in (ReduceOp.Sum, ReduceOp.Average):
            raise NotImplementedError(
                "IndexedSlices can be summed or averaged. Use tf.convert_to_tensor for other ops."
            )
        if sparse and (prescale, postscale) != (1, 1):
            raise NotImplementedError("IndexedSlices take no prescale_factor or postscale_factor. Scale their values.")
    dense = sorted(set(range(len(results))) - set(sparse))
    if dense or not sparse:
        dense_names = tuple(names[index] for index in dense if names)
        reduced = _reduce(
            Action.ALLREDUCE,
            [results[index] for index in dense],
            compression,
            op,
            prescale,
            postscale,
            name,
            process_set,
            dense_names,
            bucket,
        )
        for index, tensor in zip(dense, reduced, strict=True):
            results[index] = tensor
    if sparse:
        parts = [part for index in sparse for part in (results[index].values, results[index].indices)]
        gathered = _allgather(parts, name and f"rows of {name}", process_set, SPARSE_ROWS)
        for index, values, indices in zip(sparse, gathered[::2], gathered[1::2], strict=True):
            if op == ReduceOp.Average:
                values = values / tf.cast(size_when_run(process_set), values.dtype)
            results[index] = tf.IndexedSlices(values, indices, results[index].dense_shape)
    return results


def broadcast_all(tensors: Iterable[Any], root_rank: int, name: str | None, process_set: ProcessSet) -> list[Any]:
    with checking(Kind.BROADCAST, name, process_set):
        instruction, inputs = instruct(Action.BROADCAST, name, process_set, root=root_rank), _convert(tensors)
    strings = {index: x for index, x in enumerate(inputs) if x.dtype == tf.string}
    if not strings:
        return apply(instruction, inputs)
    # Stand-ins have the ranks compare the shapes. The bytes differ in number, so they are gathered from the root alone.
    results = apply(instruction, [tf.strings.length(x) if index in strings else x for index, x in enumerate(inputs)])
    with tf.control_dependencies(results):
        is_root = tf.cast(tf.equal(rank_op(), root_rank), tf.int32)
        sent = [values[: is_root * tf.size(values)] for values in map(_strings.to_bytes, strings.values())]
    for index, values in zip(strings, _allgather(sent, name and f"strings of {name}", process_set), strict=True):
        results[index] = _strings.from_bytes(values, strings[index].shape)
    return results


def _allgather(tensors: Iterable[Any], name: str | None, process_set: ProcessSet, note: str = "") -> list[Any]:
    with checking(Kind.ALLGATHER, name, process_set):
        instruction, inputs = instruct(Action.ALLGATHER, name, process_set), _convert(tensors)
    return apply(instruction._replace(bucket=note) if note else instruction, inputs)[:-1]


def _reduce(
    action: Action,
    tensors: Iterable[Any],
    compression: Compressor,
    op: int,
    prescale: float,
    postscale: float,
    name: str | None,
    process_set: ProcessSet,
    names: tuple[str, ...] = (),
    bucket: str = "",
) -> list[Any]:
    with checking(Kind(action), name, process_set):
        instruction = instruct(action, name, process_set, op=op, prescale=prescale, postscale=postscale, names=names)
        pairs = [compression.compress(tensor) for tensor in _convert(tensors)]
    results = apply(instruction._replace(bucket=bucket), [sent for sent, _ in pairs])
    return [compression.decompress(result, context) for result, (_, context) in zip(results, pairs, strict=True)]


def _convert(tensors: Iterable[Any]) -> list[Any]:
    return [tf.convert_to_tensor(tensor) for tensor in tensors]


def _ask(action: Action, name: str | None, set_id: int = 0) -> Any:
    return tf.identity(apply(Instruction(action, root=set_id), [])[0], name)
