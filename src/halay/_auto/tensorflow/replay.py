"""Lets one rank take the gradient of an eager call that was split, by computing the call again on all rows."""

from typing import Any

import tensorflow as tf

from halay._auto.tensorflow.calls import Call
from halay._auto.tensorflow.state import state


class Replay:
    """A pass that repeats the call's random numbers."""

    inlines = is_dry = may_build = True

    def __init__(self, call: Call, weights: list[Any]) -> None:
        self._call, self._weights, self._surroundings = call, weights, call.surroundings()
        # A read shares the variable's memory until that is next written.
        self._values = [weight.read_value() for weight in weights]
        self._inputs = [x.read_value() if isinstance(x, tf.Variable) else x for x in call.inputs]
        self._floats = [x for x in self._inputs if isinstance(x, tf.Tensor) and x.dtype.is_floating]
        self.sources = self._floats + self._values
        self.drawn: list[Any] = []
        self.assigned: list[Any] = []
        self._tape: Any = None
        self._targets: list[Any] = []

    def prepare(self) -> None:
        if self._tape is not None:
            return
        latest = [weight.read_value() for weight in self._weights]
        self._set_weights(self._values)
        try:
            with (
                state.having(current=self),
                self._surroundings(),
                self._call.attributes_kept(),
                tf.GradientTape(persistent=True) as self._tape,
            ):
                # Copies, so that a tensor which is passed twice has two gradients.
                self._inputs = [tf.identity(x) if isinstance(x, tf.Tensor) else x for x in self._inputs]
                self._floats = [x for x in self._inputs if isinstance(x, tf.Tensor) and x.dtype.is_floating]
                self._tape.watch(self._floats + self._weights)
                result = self._call.run(self._inputs)
        finally:
            self._set_weights(latest)
        self._targets = result.outputs + result.losses

    def gradients(self, index: int, upstream: Any) -> list[Any]:
        """For `sources`, of the output with this index."""
        return list(self._tape.gradient(self._targets[index], self._floats + self._weights, upstream))

    def draw(self, kind: str, shape: Any, make: Any) -> Any:
        return self.drawn.pop(0)

    def moments(self, mean: Any, variance: Any, weight: Any) -> tuple[Any, Any, Any]:
        return mean, variance, tf.cast(weight, tf.float64)

    def _set_weights(self, values: list[Any]) -> None:
        for weight, value in zip(self._weights, values, strict=True):
            weight.assign(value, read_value=False)
