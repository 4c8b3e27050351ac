"""Runs a model on this rank's rows, and gives back what it would have returned for all of them."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from halay._auto.tensorflow import _compat
from halay._auto.tensorflow.calls import Call
from halay._auto.tensorflow.check import Plan
from halay._auto.tensorflow.exchange import Exchange
from halay._auto.tensorflow.meetings import Site
from halay._auto.tensorflow.replay import Replay
from halay._auto.tensorflow.state import state


class Share:
    """The pass of a split call. Its numbers are ints if it is eager, and else tensors."""

    is_dry = False

    def __init__(self, call: Call, plan: Plan, site: Site, rows: Any, start: Any, count: Any) -> None:
        self._call, self._plan, self.site = call, plan, site
        self.rows, self.start, self.count = rows, start, count
        self.inlines = bool(plan.draws or plan.has_moments or plan.are_means)
        is_eager = tf.executing_eagerly()
        self.exchange = Exchange(True if is_eager else count < rows, [site])
        self.replay = Replay(call, plan.weights) if is_eager and site.is_taped else None
        # Each output with this rank's rows of it, if one output may have been computed from another.
        self.linked: list[tuple[Any, Any]] = []

    def run(self) -> Any:
        call = self._call
        inputs = [self._enter(x, rows) for x, rows in zip(call.inputs, call.has_rows, strict=True)]
        with state.having(current=self):
            result = call.run(inputs)
        outputs = [self._gather(index, output) for index, output in enumerate(result.outputs)]
        if len(result.losses) != len(self._plan.are_means):
            raise RuntimeError(
                f"{call.name} calls add_loss more often for some batches than for others, so --auto cannot tell how to "
                "combine the ranks' losses. Add a loss of zero in the other case."
            )
        terms = enumerate(zip(result.losses, self._plan.are_means, strict=True), len(outputs))
        losses = [self._combine(index, loss, is_mean) for index, (loss, is_mean) in terms]
        if self.site.is_taped and sum(output.dtype.is_floating for output in outputs) > 1:
            self.linked = list(zip(outputs, result.outputs, strict=True))
        return result.finish(outputs, losses)

    def draw(self, kind: str, shape: Any, make: Any) -> Any:
        """All the batch's numbers are drawn, so that each row gets those that it would in one process."""
        shape = tf.cast(shape, tf.int32) if tf.is_tensor(shape) else tf.convert_to_tensor(shape, tf.int32)
        axis = self._axis_of_rows(kind, shape)
        if axis is None:
            return self._remember(make(shape))
        each = shape[axis] // tf.maximum(self.count, 1)
        numbers = self._remember(make(tf.concat([shape[:axis], [each * self.rows], shape[axis + 1 :]], 0)))
        return tf.slice(numbers, tf.one_hot(axis, shape.shape[0], dtype=tf.int32) * (each * self.start), shape)

    def moments(self, mean: Any, variance: Any, weight: Any) -> tuple[Any, Any, Any]:
        """In float64 one exchange is enough: the mean's square cancels without harm."""
        weight, wide = tf.cast(weight, tf.float64), tf.cast(mean, tf.float64)
        sums = tf.stack([wide, tf.cast(variance, tf.float64) + wide * wide, tf.ones_like(wide)]) * weight
        first, second, weights = tf.unstack(self.exchange.sum([sums])[0])
        wide = tf.math.divide_no_nan(first, weights)
        spread = tf.math.divide_no_nan(second, weights) - wide * wide
        spread += tf.stop_gradient(tf.maximum(spread, 0) - spread)
        return tf.cast(wide, mean.dtype), tf.cast(spread, variance.dtype), tf.stop_gradient(tf.reduce_max(weights))

    def _axis_of_rows(self, kind: str, shape: Any) -> int | None:
        if (key := (kind, shape.shape[0])) in self._plan.draws:
            return self._plan.draws[key]
        if tf.executing_eagerly():
            return 0 if shape.shape[0] and shape[0] == self.count else None
        self.site.refuse("it draws random numbers in a branch that the check did not take")
        return None

    def _remember(self, numbers: Any) -> Any:
        if self.replay:
            self.replay.drawn.append(numbers)
        return numbers

    def _enter(self, x: Any, has_rows: bool) -> Any:
        if isinstance(x, np.ndarray) and (tf.executing_eagerly() or not has_rows):
            return x[self.start : self.start + self.count] if has_rows else x
        if not has_rows and isinstance(x, tf.Variable):
            return x
        x = tf.convert_to_tensor(x)
        if self.site.is_taped and x.dtype.is_floating:
            x = self.exchange.enter(x)
        return x[self.start : self.start + self.count] if has_rows else x

    def _gather(self, index: int, output: Any) -> Any:
        whole = self.exchange.gather_unrecorded(output, self._call.rows)
        self._record(index, whole, output, functools.partial(self.exchange.scatter, start=self.start, own=output))
        return whole

    def _combine(self, index: int, loss: Any, is_mean: bool) -> Any:
        if is_mean:
            loss *= tf.cast(self.count, loss.dtype) / tf.cast(tf.maximum(self.rows, 1), loss.dtype)
        with _compat.unrecorded():
            (total,) = self.exchange.sum([loss])
        self._record(index, total, loss, lambda grad: self.exchange.sum([grad])[0] if self.exchange.goes_on() else grad)
        return total

    def _record(self, index: int, whole: Any, own: Any, to_own: Any) -> None:
        """One record for each output, so that an unused one gives its weights no gradient, and not one of zero."""
        replay = self.replay
        if replay is None:
            _compat.record_gradient([whole], [own], lambda grad: [to_own(grad)])
            return

        def backward(grad: Any) -> list[Any]:
            if state.is_reducing:
                return [to_own(grad), *[None] * len(replay.sources)]
            return [None, *replay.gradients(index, grad)]

        _compat.record_gradient([whole], [own, *replay.sources], backward)
