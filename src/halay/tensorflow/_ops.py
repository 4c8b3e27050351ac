"""The collectives' ops with their gradients, whose scales are Horovod's, as in `halay.torch._autograd`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from halay._api import basics
from halay._graphs.instruction import Action, Instruction, decode
from halay._request import ReduceOp
from halay._runtime.process_sets import ProcessSet, global_process_set
from halay.tensorflow import _compat, _device, _forward
from halay.tensorflow._kernel import ASYNCHRONOUS_OP, BLOCKING_OP, GENERATED
from halay.tensorflow._xla import compile_collective, order_handle

_STACKED = {ReduceOp.Min: tf.reduce_min, ReduceOp.Max: tf.reduce_max, ReduceOp.Product: tf.reduce_prod}


def apply(instruction: Instruction, inputs: Sequence[Any], order: Any = None) -> list[Any]:
    """Takes tensors, and returns the outputs that the instruction's `Action` describes.

    `order` is given for the gradient of a compiled op, which is compiled too wherever it is traced.
    """
    inputs = list(inputs)
    is_eager = tf.executing_eagerly()
    if not is_eager:
        instruction = _forward.name_uniquely(instruction)
        if order is not None or _compat.is_compiling():
            order = order_handle() if order is None else order
            return _with_gradient(functools.partial(compile_collective, order=order), instruction, inputs, order)
    if lent := _device.choose_lent(inputs):
        return _with_gradient(_forward.on_device, instruction._replace(lent=lent), inputs, None)
    return _forward.eagerly(instruction, inputs) if is_eager else _forward.in_graph(instruction, inputs)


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


def _with_gradient(
    run: Callable[[Instruction, list[Any]], list[Any]], instruction: Instruction, inputs: list[Any], order: Any
) -> list[Any]:
    """For what is more than one of Halay's ops, and so cannot use the gradient that those have registered."""

    @tf.custom_gradient
    def collective(*operands: Any) -> tuple[list[Any], Any]:
        outputs = run(instruction, list(operands))
        return outputs, lambda *grads: _backward(instruction, operands, outputs, grads, order)

    return list(collective(*inputs)) if inputs else run(instruction, inputs)


def _backward(
    instruction: Instruction, inputs: Sequence[Any], outputs: Sequence[Any], grads: Sequence[Any], order: Any
) -> list[Any]:
    chosen = [index for index, x in enumerate(inputs) if x.dtype.is_floating or x.dtype.is_complex]
    if not chosen:
        return [None] * len(inputs)
    upstream = [tf.zeros_like(outputs[i]) if grads[i] is None else tf.convert_to_tensor(grads[i]) for i in chosen]
    upstream = [tf.cast(grad, outputs[i].dtype) for i, grad in zip(chosen, upstream, strict=True)]
    process_set = instruction.process_set()
    action, name, ranks, op, prescale, postscale, root, *_ = instruction
    is_unscoped = name is not None and name.startswith(GENERATED) and name.removeprefix(GENERATED).isdigit()
    if name is not None:
        # A made-up name is not passed on, as the gradient of one op may be taken twice in a graph.
        name = None if name.startswith(GENERATED) else f"gradient of {name}"

    def collective(action: Action, tensors: list[Any], *settings: Any, suffix: str = "") -> list[Any]:
        with _forward.ignoring_name_scope(is_unscoped):
            return apply(Instruction(action, name and name + suffix, ranks, *settings), tensors, order)

    is_linear = op not in _STACKED
    if action is Action.ALLREDUCE:
        found = collective(action, upstream, *((op, prescale) if is_linear else (ReduceOp.Sum, 1.0)), postscale)
    elif action is Action.REDUCESCATTER:
        factor = postscale * (prescale if is_linear else 1)
        size = 1 if op == ReduceOp.Average else size_when_run(process_set, order)
        found = collective(Action.ALLGATHER, [grad * (factor * tf.cast(size, grad.dtype)) for grad in upstream])[:-1]
    elif action is Action.ALLTOALL:
        back, _ = collective(action, [upstream[0], outputs[1] if order is None else tf.zeros(0, tf.int32)])
        unsent = inputs[0][tf.shape(back)[0] :]  # The rows beyond the splits.
        found = [tf.concat([back, tf.zeros_like(unsent)], 0)]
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
