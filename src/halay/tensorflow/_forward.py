"""Runs an instruction's op at once, or puts it into a graph.

Ranks must agree on which of their ops belong together, although an executor runs ops in any order it likes:

- In a tf.function, ops without a name keep program order. They block, and pair by their numbers.
- An op with a name pairs by it. It is asynchronous, so it may start at any time and holds no thread.
- A bucket of gradients has no name and keeps program order, but is asynchronous too.
- Where there is no program order, as in a session's graph, each op is given a name by order of creation.
"""

import collections
import contextlib
import functools
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from halay._graphs.execute import raise_interruption
from halay._graphs.instruction import Action, Instruction
from halay.tensorflow import _compat, _device
from halay.tensorflow._kernel import ASYNCHRONOUS_OP, BLOCKING_OP, GENERATED

_WITH_ROWS = (Action.ALLGATHER, Action.ALLTOALL, Action.REDUCESCATTER)
_WITH_TENSORS = (Action.ALLREDUCE, Action.BROADCAST, *_WITH_ROWS)
# TensorFlow numbers these scopes by what else a rank has built.
_AUTOMATIC_SCOPE = re.compile(
    r"(cond|case|switch_case|while|map|scan|fold[lr]|gradients|gradient_tape|training)(_\d+)?"
)
# For each graph, how often each name, or none, has been used with each process set.
_name_uses: weakref.WeakKeyDictionary[Any, collections.Counter[object]] = weakref.WeakKeyDictionary()


def eagerly(instruction: Instruction, inputs: list[Any]) -> list[Any]:
    dtypes = _output_dtypes(instruction, inputs)
    attributes = {"Tin": [x.dtype for x in inputs], "Tout": dtypes}
    try:
        return _compat.run_eagerly(BLOCKING_OP, [_eager_constant(instruction), *inputs], attributes, len(dtypes))
    except tf.errors.CancelledError:
        raise_interruption()
        raise


def _constant(instruction: Instruction) -> Any:
    with tf.device("/cpu:0"):
        return tf.constant(np.frombuffer(instruction.encode(), np.uint8), name="instruction")


_eager_constant = functools.lru_cache(256)(_constant)


def _output_dtypes(instruction: Instruction, inputs: list[Any]) -> list[Any]:
    has_counts = instruction.action is Action.ALLGATHER or instruction.action not in _WITH_TENSORS
    return [x.dtype.base_dtype for x in inputs] + [tf.int32] * has_counts


def name_uniquely(instruction: Instruction) -> Instruction:
    """Ops that may run side by side must have names, and different ones."""
    graphs = _compat.enclosing_graphs()
    unordered = [graph for graph in graphs if not _compat.keeps_program_order(graph)]
    name = instruction.name
    if instruction.action not in _WITH_TENSORS or (name is None and not unordered):
        return instruction
    uses = _name_uses.setdefault(unordered[-1] if unordered else graphs[0], collections.Counter())
    uses[instruction.ranks, name] += 1
    use = uses[instruction.ranks, name]
    if name is not None:
        return instruction._replace(name=name if use == 1 else f"{name} ({use})")
    # Graphs that run at once have the same numbers. As in Horovod, a name scope around each tells them apart.
    scope = unordered[-1].get_name_scope().partition("/")[0]
    place = f" in {scope}" if scope and not _AUTOMATIC_SCOPE.fullmatch(scope) else ""
    return instruction._replace(name=f"{GENERATED}{use}{place}")


def ignoring_name_scope(is_asked: bool) -> contextlib.AbstractContextManager[None]:
    """The scope is part of the names that `name_uniquely` makes up, and may differ between ranks."""
    return _at_top_scope() if is_asked and not tf.executing_eagerly() else contextlib.nullcontext()


@contextlib.contextmanager
def _at_top_scope() -> Iterator[None]:
    with contextlib.ExitStack() as scopes:
        for graph in _compat.enclosing_graphs():
            scopes.enter_context(graph.name_scope(None))
        yield


def in_graph(instruction: Instruction, inputs: list[Any]) -> list[Any]:
    graph = tf.compat.v1.get_default_graph()
    is_bucket = instruction.bucket and instruction.action is Action.ALLREDUCE
    op_type = BLOCKING_OP if instruction.name is None and not is_bucket else ASYNCHRONOUS_OP
    dtypes = _output_dtypes(instruction, inputs)
    attributes = {
        key: tf.compat.v1.AttrValue(list={"type": [dtype.as_datatype_enum for dtype in value]})
        for key, value in (("Tin", [x.dtype.base_dtype for x in inputs]), ("Tout", dtypes))
    }
    with tf.name_scope(f"Halay{instruction.action.title()}"), tf.device("/cpu:0"):
        operands = [_constant(instruction), *(tf.convert_to_tensor(x, x.dtype.base_dtype) for x in inputs)]
        op = _compat.create_op(graph, op_type, operands, dtypes, attributes)
    if instruction.name is not None:
        _compat.exempt_from_program_order(op)
    if not instruction.lent:
        _set_shapes(instruction, inputs, op.outputs)
    return list(op.outputs)


def _set_shapes(instruction: Instruction, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    for index, output in enumerate(outputs):
        if instruction.action not in _WITH_TENSORS:
            output.set_shape([])
        elif index < len(inputs) and inputs[index].shape.rank is not None:
            shape = inputs[index].shape.as_list()
            output.set_shape([None, *shape[1:]] if instruction.action in _WITH_ROWS else shape)


def on_device(instruction: Instruction, inputs: Sequence[Any]) -> list[Any]:
    """For an instruction whose tensors are lent."""
    lent, is_eager = set(instruction.lent), tf.executing_eagerly()

    def call(function: Any, arguments: list[Any], dtypes: Any) -> Any:
        if is_eager:
            return function(*arguments)
        results = tf.py_function(function, arguments, dtypes)
        if instruction.name is not None:
            _compat.exempt_from_program_order(tf.nest.flatten(results)[0].op)
        return results

    tensors = [inputs[position] for position in instruction.lent]
    ticket = call(functools.partial(_device.lend, instruction.lent), tensors, tf.int64)
    stand_ins = [ticket if position in lent else x for position, x in enumerate(inputs)]
    outputs = (eagerly if is_eager else in_graph)(instruction, stand_ins)
    results = call(_device.collect, [ticket, outputs[instruction.lent[0]]], [x.dtype.base_dtype for x in tensors])
    for position, result in zip(instruction.lent, results, strict=True):
        outputs[position] = result
    if not is_eager:
        _set_shapes(instruction, inputs, outputs)
    return outputs
