"""Reduces a step's gradients, in one op or in buckets. The tape and all optimizers come here."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from halay._api.gradient_options import Reduction
from halay._graphs.resizing import may_be_needed
from halay._request import Kind, ReduceOp
from halay.tensorflow._buckets import plan_buckets
from halay.tensorflow._collectives import allreduce_all, checking
from halay.tensorflow._compat import is_compiling
from halay.tensorflow._ops import size_when_run


class GradientReducer:
    def __init__(self, reduction: Reduction, scales_local: bool = True) -> None:
        self._reduction = reduction
        self._scales_local = scales_local
        self._local: dict[int, Any] = {}

    def keep_local(self, variable: Any) -> None:
        """Leave this variable's gradient unreduced, as each rank has its own part of the model in it."""
        self._local[identity(variable)] = variable

    def is_local(self, variable: Any) -> bool:
        return bool(self._local) and identity(variable) in self._local

    def is_repeatable(self) -> bool:
        """Whether reducing again does no harm: an average of equal gradients is those gradients."""
        return self._reduction.op == ReduceOp.Average and not self._local

    def reduce(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """None stays None, and must be so on every rank."""
        reduction, results = self._reduction, list(grads)
        if not may_be_needed(reduction):
            return results
        shared = [index for index, variable in enumerate(variables) if not self.is_local(variable)]
        # By position, because Keras numbers its names by what else a rank has built.
        names = {index: f"gradient {place}" for place, index in enumerate(shared) if grads[index] is not None}
        # XLA cannot gather a number of rows that differs between ranks, and has no sparse updates to gain.
        is_linear = reduction.op in (ReduceOp.Sum, ReduceOp.Average)
        densifies = reduction.sparse_as_dense or is_compiling() or not is_linear or reduction.predivide != 1
        with checking(Kind.ALLREDUCE, None, reduction.process_set):
            sent = {name: _as_sent(grads[i], densifies) for i, name in names.items()}
            buckets = plan_buckets(sent, {name: variables[i] for i, name in names.items()}, reduction.process_set)
        reduced = self._reduce_in_buckets(sent, buckets) if buckets else self._reduce_at_once(sent)
        for index, name in names.items():
            results[index] = reduced[name]
        if self._scales_local and len(shared) < len(grads):
            size = size_when_run(reduction.process_set)
            for index in set(range(len(grads))) - set(shared):
                results[index] = divide(grads[index], size)
        return results

    def _reduce_in_buckets(self, grads: dict[str, Any], buckets: list[tuple[list[str], str]]) -> dict[str, Any]:
        """One after the other, in a session too, so that what travels together never depends on timing."""
        early: dict[str, Any] = {}
        previous: list[Any] = []
        for names, words in buckets:
            with tf.control_dependencies(previous):
                early |= self._reduce_at_once({name: grads[name] for name in names}, words)
            previous = [early[names[0]]]
        with tf.control_dependencies(previous):
            rest = self._reduce_at_once({name: grad for name, grad in grads.items() if name not in early})
        # As with one op, no variable is updated unless all gradients have arrived.
        with tf.control_dependencies([tf.group(list(rest.values()))]):
            return rest | {name: tf.identity(grad) for name, grad in early.items()}

    def _reduce_at_once(self, grads: dict[str, Any], bucket: str = "") -> dict[str, Any]:
        reduction, names = self._reduction, list(grads)
        settings = reduction.compression, reduction.op, *reduction.scales, None, reduction.process_set
        return dict(zip(names, allreduce_all(grads.values(), *settings, names, bucket), strict=True))


def _as_sent(grad: Any, densifies: bool) -> Any:
    return grad if isinstance(grad, tf.IndexedSlices) and not densifies else tf.convert_to_tensor(grad)


def identity(variable: Any) -> int:
    """The same for a Keras variable and for the TensorFlow variable inside it."""
    return id(getattr(variable, "handle", variable))


def divide(grad: Any, divisor: Any) -> Any:
    if grad is None:
        return None
    if tf.is_tensor(divisor):
        divisor = tf.cast(divisor, grad.dtype)
    if isinstance(grad, tf.IndexedSlices):
        return tf.IndexedSlices(grad.values / divisor, grad.indices, grad.dense_shape)
    return grad / divisor


def add_pass(held: Any, grad: Any, is_due: Any) -> Any:
    """The sum over a step's passes so far. The variable `held` keeps it, unless this pass completes the step."""
    total = held + (0 if grad is None else tf.convert_to_tensor(grad))
    with tf.control_dependencies([held.assign(tf.where(is_due, tf.zeros_like(total), total), read_value=False)]):
        return tf.identity(total)
