"""Puts an instruction into a graph, or runs it at once, and gives it its gradient.

Ranks must agree on which of their ops belong together, although an executor runs ops in any order it likes:

- In a tf.function, ops without a name keep program order. They block, and pair by their numbers.
- An op with a name pairs by it. It is asynchronous, so it may start at any time and holds no thread.
- A bucket of gradients has no name and keeps program order, but is asynchronous too.
- Where there is no program order, as in a session's graph, each op is given a name by order of creation.
"""

import collections
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from halay._api import basics
from halay._graphs.execute import raise_interruption
from halay._graphs.instruction import Action, Instruction, decode
from halay._request import ReduceOp
from halay._runtime.process_sets import ProcessSet, global_process_set
from halay.tensorflow import _compat, _device
from halay.tensorflow._kernel import ASYNCHRONOUS_OP, BLOCKING_OP, GENERATED
from halay.tensorflow._xla import compile_collective, order_handle

_WITH_ROWS = (Action.ALLGATHER, Action.ALLTOALL, Action.REDUCESCATTER)
_WITH_TENSORS = (Action.ALLREDUCE, Action.BROADCAST, *_WITH_ROWS)
_STACKED = {ReduceOp.Min: tf.reduce_min, ReduceOp.Max: tf.reduce_max, ReduceOp.Product: tf.reduce_prod}

# For each graph, how often each name, or none, has been used with each process set.
_name_uses: weakref.WeakKeyDictionary[Any, collections.Counter[object]] = weakref.WeakKeyDictionary()


def apply(instruction: Instruction, inputs: Sequence[Any], order: Any = None) -> list[Any]:
    """Takes tensors, and returns the outputs that the instruction's `Action` describes.

    `order` is given for the gradient of a compiled op, which is compiled too wherever it is traced.
    """
    inputs = list(inputs)
    is_eager = tf.executing_eagerly()
    if not is_eager:
        instruction = _name_uniquely(instruction)
        if order is not None or _compat.is_compiling():
            return _apply_compiled(instruction, inputs, order_handle() if order is None else order)
    if lent := _device.choose_lent(inputs):
        return _apply_on_device(instruction._replace(lent=lent), inputs)
    return _apply_eagerly(instruction, inputs) if is_eager else _apply_in_graph(instruction, inputs)


def size_when_run(process_set: ProcessSet, order: Any = None) -> Any:
    """A number, or a tensor in a graph that may run after the job's size has changed."""
    if process_set is global_process_set and not tf.executing_eagerly():
        return apply(Instruction(Action.SIZE), [], order)[0]
    return len(process_set.ranks)


def _position_when_run(process_set: ProcessSet, order: Any) -> Any:
    rank = basics.rank() if tf.executing_eagerly() else apply(Instruction(Action.RANK), [], order)[0]
    if process_set is global_process_set:
        return rank
    return tf.reduce_sum(tf.cast(tf.constant(process_set.ranks) < rank, tf.int32))


def _apply_eagerly(instruction: Instruction, inputs: list[Any]) -> list[Any]:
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


def _name_uniquely(instruction: Instruction) -> Instruction:
    """Ops that may run side by side must have names, and different ones."""
    graphs = _compat.enclosing_graphs()
    unordered = [graph for graph in graphs if not _compat.keeps_program_order(graph)]
    name = instruction.name
    if instruction.action not in _WITH_TENSORS or (name is None and not unordered):
        return instruction
    uses = _name_uses.setdefault(unordered[-1] if unordered else graphs[0], collections.Counter())
    uses[instruction.ranks, name] += 1
    use = uses[instruction.ranks, name]
    return instruction._replace(name=f"{GENERATED}{use}" if name is None else name if use == 1 else f"{name} ({use})")


def _apply_in_graph(instruction: Instruction, inputs: list[Any]) -> list[Any]:
    graph = tf.compat.v1.get_default_graph()
    op_type = BLOCKING_OP if instruction.name is None and not instruction.bucket else ASYNCHRONOUS_OP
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


def _apply_on_device(instruction: Instruction, inputs: list[Any]) -> list[Any]:
    lent, is_eager = set(instruction.lent), tf.executing_eagerly()

    def call(function: Any, arguments: list[Any], dtypes: Any) -> Any:
        if is_eager:
            return function(*arguments)
        results = tf.py_function(function, arguments, dtypes)
        if instruction.name is not None:
            _compat.exempt_from_program_order(tf.nest.flatten(results)[0].op)
        return results

    @tf.custom_gradient
    def collective(*operands: Any) -> tuple[list[Any], Any]:
        tensors = [operands[position] for position in instruction.lent]
        ticket = call(functools.partial(_device.lend, instruction.lent), tensors, tf.int64)
        stand_ins = [ticket if position in lent else x for position, x in enumerate(operands)]
        outputs = (_apply_eagerly if is_eager else _apply_in_graph)(instruction, stand_ins)
        results = call(_device.collect, [ticket, outputs[instruction.lent[0]]], [x.dtype.base_dtype for x in tensors])
        for position, result in zip(instruction.lent, results, strict=True):
            outputs[position] = result
        if not is_eager:
            _set_shapes(instruction, operands, outputs)
        return outputs, lambda *grads: _backward(instruction, operands, outputs, grads, None)

    return list(collective(*inputs))


def _apply_compiled(instruction: Instruction, inputs: list[Any], order: Any) -> list[Any]:
    @tf.custom_gradient
    def collective(*operands: Any) -> tuple[list[Any], Any]:
        outputs = compile_collective(instruction, list(operands), order)
        return outputs, lambda *grads: _backward(instruction, operands, outputs, grads, order)

    return list(collective(*inputs)) if inputs else compile_collective(instruction, inputs, order)


def _backward(
    instruction: Instruction, inputs: Sequence[Any], outputs: Sequence[Any], grads: Sequence[Any], order: Any
) -> list[Any]:
    """The scales are Horovod's, as in `halay.torch._autograd`."""
    chosen = [index for index, x in enumerate(inputs) if x.dtype.is_floating or x.dtype.is_complex]
    if not chosen:
        return [None] * len(inputs)
    upstream = [tf.zeros_like(outputs[i]) if grads[i] is None else tf.convert_to_tensor(grads[i]) for i in chosen]
    upstream = [tf.cast(grad, outputs[i].dtype) for i, grad in zip(chosen, upstream, strict=True)]
    process_set = instruction.process_set()
    action, name, ranks, op, prescale, postscale, root, *_ = instruction
    if name is not None:
        # A made-up name is not passed on, as the gradient of one op may be taken twice in a graph.
        name = None if name.startswith(GENERATED) else f"gradient of {name}"

    def collective(action: Action, tensors: list[Any], *settings: Any, suffix: str = "") -> list[Any]:
        return apply(Instruction(action, name and name + suffix, ranks, *settings), tensors, order)

    is_linear = op not in _STACKED
    if action is Action.ALLREDUCE:
        found = collective(action, upstream, *((op, prescale) if is_linear else (ReduceOp.Sum, 1.0)), postscale)
    elif action is Action.REDUCESCATTER:
        factor = postscale * (prescale if is_linear else 1)
        size = 1 if op == ReduceOp.Average else size_when_run(process_set, order)
        found = collective(Action.ALLGATHER, [grad * (factor * tf.cast(size, grad.dtype)) for grad in upstream])[:-1]
    elif action is Action.ALLTOALL:
        (back, _), x = (
            collective(action, [upstream[0], outputs[1] if order is None else tf.zeros(0, tf.int32)]),
            inputs[0],
        )
        found = [tf.concat([back, tf.zeros_like(x[tf.shape(back)[0] :])], 0)]  # Rows beyond the splits were not sent.
    else:
        found = collective(Action.ALLREDUCE, upstream, ReduceOp.Average)
        if action is Action.ALLGATHER:
            me = _position_when_run(process_set, order)
            found = [_own_rows(mean, inputs[i], outputs[-1][i], me) for i, mean in zip(chosen, found, strict=True)]
        else:
            # Not zeros_like alone: the allreduce must stay in the graph, and in that of a second derivative.
            is_root = tf.equal(_position_when_run(global_process_set, order), root)
            found = [tf.where(is_root, mean, tf.zeros_like(mean)) for mean in found]

    if not is_linear:
        # Repeats the reduction on all ranks' inputs, so that ties and zeros are treated as TensorFlow treats them.
        stacks = collective(Action.ALLGATHER, [inputs[i][tf.newaxis] for i in chosen], suffix=" (inputs)")[:-1]
        with tf.GradientTape() as tape:
            tape.watch(stacks)
            reduced = [_STACKED[ReduceOp(op)](stack * prescale, axis=0) for stack in stacks]
        me = _position_when_run(process_set, order)
        found = [tf.gather(grad, me) for grad in tape.gradient(reduced, stacks, found)]
    by_index = {index: tf.ensure_shape(grad, inputs[index].shape) for index, grad in zip(chosen, found, strict=True)}
    return [by_index.get(index) for index in range(len(inputs))]


def _own_rows(gathered: Any, own: Any, rows: Any, me: Any) -> Any:
    """The size is taken from `own`, because XLA must know it when it compiles."""
    shape = tf.shape(own)
    start = tf.reduce_sum(rows * tf.cast(tf.range(tf.size(rows)) < me, rows.dtype))
    return tf.slice(gathered, tf.concat([[start], tf.zeros_like(shape[1:])], 0), shape)


def _gradient_of_op(op: Any, *grads: Any) -> list[Any]:
    text, *inputs = op.inputs
    return [None, *_backward(decode(tf.get_static_value(text).tobytes()), inputs, op.outputs, grads, None)]


tf.RegisterGradient(BLOCKING_OP)(_gradient_of_op)
tf.RegisterGradient(ASYNCHRONOUS_OP)(_gradient_of_op)
