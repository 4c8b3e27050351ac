"""Estimates from a model's ops how much splitting it saves. The clock cannot tell work from the cost of starting it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

# For a core and for a GPU: multiplications a second, and values that simple ops write in a second.
_SPEEDS = {False: (2.5e10, 1e9), True: (5e12, 5e10)}
# Seconds to start an op in a graph and eagerly, and to enter a call and meet in it.
_STARTS = {False: 5e-6, True: 5e-5}
_ENTRY = 1e-3
# An optimizer goes through each weight about this often.
_UPDATE_PASSES = 8
_VIEWS = ("ReadVariableOp", "Identity", "Reshape", "StopGradient", "ExpandDims", "Squeeze")


@dataclasses.dataclass
class Cost:
    """Of one forward pass."""

    ops: int = 0
    multiplications: float = 0
    values: float = 0
    weights: int = 0

    def count(self, op_type: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.ops += 1
        if op_type in _VIEWS or not outputs:
            return
        sizes = [math.prod(tensor.shape or ()) for tensor in (*inputs, outputs[0]) if isinstance(tensor, tf.Tensor)]
        self.values += sizes[-1]
        if ("MatMul" in op_type or op_type == "Einsum") and len(sizes) == 3:
            is_batched = op_type != "MatMul" and inputs[1].shape[:-2] == outputs[0].shape[:-2]
            self.multiplications += math.sqrt(math.prod(sizes) / (math.prod(inputs[1].shape[:-2]) if is_batched else 1))
        elif "Conv" in op_type and len(inputs) > 1:
            self.multiplications += sizes[-1] * math.prod(inputs[1].shape) / max(1, outputs[0].shape[-1])

    def seconds(self, has_backward: bool, is_eager: bool) -> tuple[float, float]:
        """What these rows cost, and what any number of rows would."""
        multiplications, values = _SPEEDS[bool(tf.config.get_visible_devices("GPU"))]
        passes = 3 if has_backward else 1
        update = has_backward * (not is_eager) * _UPDATE_PASSES * self.weights / values
        work = self.multiplications / multiplications + self.values / values
        return passes * work, passes * self.ops * _STARTS[is_eager] + _ENTRY + update


def gain(seconds_a_row: float, fixed: float, rows: int, own_rows: int) -> float:
    return (fixed + rows * seconds_a_row) / (fixed + own_rows * seconds_a_row)
