"""A few numbers for each tensor, which tell whether the ranks hold the same one up to rounding."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

# Hosts with different processors round differently, in the checksum too.
_TOLERANCE = 2e-5
# Each group of rows has a checksum of its own, so that one odd row stands out.
_GROUPS = 64


def of_tensors(tensors: Sequence[Any]) -> Any:
    """Pairs of a sum that depends on the order, and the scale of its rounding."""
    return tf.concat([tf.zeros([0, 2], tf.float64), *map(_of_tensor, tensors)], 0)


def of_weights(weights: Sequence[Any]) -> Any:
    """There are many, so each gets one op. Their norms differ at once when their updates do."""
    wide = [tf.cast(each, tf.float32) if each.dtype.size < 4 else each for each in weights]
    norms = [tf.nn.l2_loss(each) for each in wide]
    if len({norm.dtype for norm in norms}) > 1:
        norms = [tf.cast(norm, tf.float64) for norm in norms]
    return tf.stack(norms) if norms else tf.zeros([0])


def agree(one: np.ndarray, other: np.ndarray) -> bool:
    if one.shape != other.shape:
        return False
    if one.tobytes() == other.tobytes():
        return True
    values, scales = (one, other), np.abs(one)
    if one.ndim == 2:
        values, scales = (one[:, 0], other[:, 0]), one[:, 1]
    with np.errstate(invalid="ignore"):
        are_near = np.abs(values[0] - values[1]) <= _TOLERANCE * scales
    return bool(np.all(are_near | (values[0] == values[1]) | (np.isnan(values[0]) & np.isnan(values[1]))))


def _of_tensor(tensor: Any) -> Any:
    tensor = tf.convert_to_tensor(tensor)
    if tensor.dtype.is_complex:
        tensor = tf.math.real(tensor) + 2 * tf.math.imag(tensor)
    is_exact = not tensor.dtype.is_floating
    dtype = tf.float64 if tensor.dtype.size == 8 or (is_exact and tensor.dtype.size > 1) else tf.float32
    shape = tf.shape(tensor) if tensor.shape.rank else tf.constant([1])
    width = tf.reduce_prod(shape[1:])
    matrix = tf.reshape(tf.cast(tensor, dtype), [shape[0], width])
    pattern = _known_pattern(int(width), dtype) if tf.executing_eagerly() else _pattern(width, dtype)
    sums = tf.linalg.matvec(matrix, pattern)
    scales = tf.sqrt(tf.einsum("ij,ij->i", matrix, matrix)) * (1e-6 if is_exact and dtype == tf.float64 else 1)
    index = tf.range(shape[0])
    pairs = tf.cast(tf.stack([sums, scales], 1), tf.float64) * (2 + tf.cos(tf.cast(index, tf.float64)))[:, None]
    return tf.math.unsorted_segment_sum(pairs, index % _GROUPS, _GROUPS)


def _pattern(width: Any, dtype: Any) -> Any:
    return tf.cast(tf.range(width) % 251 * 97 % 251, dtype) / 125 - 1.004


_known_pattern = functools.lru_cache(16)(_pattern)
