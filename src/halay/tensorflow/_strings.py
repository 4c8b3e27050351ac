"""Tensors of strings as the numbers that a collective can carry, and back."""

from typing import Any

import numpy as np
import tensorflow as tf

_CHARACTERS = np.array([bytes([value]) for value in range(256)], object)


def to_bytes(strings: Any) -> Any:
    return tf.io.decode_raw(tf.io.serialize_tensor(strings), tf.uint8)


def from_bytes(values: Any, shape: Any) -> Any:
    serialized = tf.strings.reduce_join(tf.gather(_CHARACTERS, tf.cast(values, tf.int32)))
    return tf.ensure_shape(tf.io.parse_tensor(serialized, tf.string), shape)
