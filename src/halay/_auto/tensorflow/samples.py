"""The rows that a check runs on, and how closely its results must agree."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from halay._auto.tensorflow.calls import Call
from halay._auto.tensorflow.state import Unsplittable

# Lengths that a model's other axes seldom have.
ROWS = 7
PARTS = (slice(0, 2), slice(2, ROWS))
# Tried in turn for an axis whose length the graph does not know.
_GUESSES = (16, 64, 256)
_TOLERANCES = {"float64": 1e-9, "float16": 2e-2, "bfloat16": 1e-1}
_TOLERANCE = 2e-4


def choose(call: Call) -> Iterator[list[Any]]:
    """Inputs to try: the batch's first rows, or made-up ones where a graph is being built. They are made on demand."""
    known = [tf.get_static_value(x) if tf.is_symbolic_tensor(x) else x for x in call.inputs]
    for x, value, rows in zip(call.inputs, known, call.has_rows, strict=True):
        if value is None and not x.shape.rank and not x.dtype.is_floating and not rows:
            raise Unsplittable("it takes a switch or a count whose value only the running graph knows")

    def sample(x: Any, value: Any, rows: bool, guess: int, random: np.random.Generator) -> Any:
        if value is not None and (not rows or value.shape[0]):
            chosen = np.arange(ROWS) % value.shape[0] if rows else None
            if isinstance(x, np.ndarray):
                return x if chosen is None else x[chosen]
            return tf.identity(value) if chosen is None else tf.gather(value, chosen)
        shape = [guess if length is None else length for length in x.shape]
        shape[:rows] = [ROWS] * rows
        # They stay in the range of a logarithm and of the smallest embedding, also after a cast.
        dtype = tf.as_dtype(x.dtype)
        values = random.uniform(0.05, 255 if dtype == tf.uint8 else 1.95, shape)
        return tf.cast(values if dtype.is_floating or dtype.is_complex else values // 1, dtype)

    def candidates() -> Iterator[list[Any]]:
        is_open = any(None in list(x.shape)[1:] for x in call.inputs)
        for guess in _GUESSES if is_open else _GUESSES[:1]:
            random = np.random.default_rng(0)
            yield [sample(*each, guess, random) for each in zip(call.inputs, known, call.has_rows, strict=True)]

    return candidates()


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """TF32 rounds by so much that it could hide a difference, or pass for one."""
    was_on = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_on)


def noise(shape: Any, dtype: Any) -> Any:
    return tf.cast(np.random.default_rng(1).normal(size=shape), dtype)


def magnitude(tensor: Any) -> float:
    values = np.abs(_numbers(tensor))
    return float(values[np.isfinite(values)].max(initial=0))


def are_close(expected: Any, found: Any, scale: float | None = None, is_gradient: bool = False) -> bool:
    dtype = tf.convert_to_tensor(expected).dtype
    one, other = _numbers(expected), _numbers(found)
    if one.shape != other.shape:
        return False
    tolerance = _TOLERANCES.get(dtype.name, _TOLERANCE) if dtype.is_floating or dtype.is_complex else 0
    if is_gradient:  # Rounding may move a value across a ReLU's kink.
        tolerance = min(100 * tolerance, 0.25)
    return bool(np.allclose(one, other, 0, tolerance * (magnitude(one) if scale is None else scale)))


def total(gradients: Sequence[Any]) -> Any:
    return sum(tf.convert_to_tensor(gradient) for gradient in gradients if gradient is not None)


def pooled(moments: Sequence[tuple[Any, Any, Any]]) -> list[Any]:
    """The mean and variance of all parts together, from each part's mean, variance and weight."""
    parts = [[_numbers(each).astype(np.float64) for each in part] for part in moments]
    weight = max(1.0, sum(weight for _, _, weight in parts))
    mean = sum(mean * weight for mean, _, weight in parts) / weight
    return [mean, sum((variance + (own - mean) ** 2) * weight for own, variance, weight in parts) / weight]


def _numbers(tensor: Any) -> Any:
    values = np.asarray(tensor)
    return values if values.dtype in (np.float32, np.float64) or values.dtype.kind == "c" else values.astype(np.float64)
