"""The ways in which TensorFlow runs a function."""

import numpy as np
import tensorflow as tf

MODES = ["eager", "function", "unknown shapes", "xla", "xla with unknown shapes", "session"]
UNCOMPILED = [mode for mode in MODES if "xla" not in mode]


def run(mode, function, *arrays):
    """Call `function` on the arrays, and return its results as arrays."""
    if mode == "session":
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            inputs = [tf.compat.v1.placeholder(array.dtype, [None] * array.ndim) for array in arrays]
            return session.run(function(*inputs), dict(zip(inputs, arrays, strict=True)))
    if mode != "eager":
        shapes = [None if mode == "unknown shapes" else [None] * array.ndim for array in arrays]
        signature = [tf.TensorSpec(shape, array.dtype) for shape, array in zip(shapes, arrays, strict=True)]
        function = tf.function(
            function, signature if "unknown" in mode else None, autograph=False, jit_compile="xla" in mode
        )
    return tf.nest.map_structure(np.asarray, function(*map(tf.constant, arrays)))


def assert_same(actual, expected):
    for one, other in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)
