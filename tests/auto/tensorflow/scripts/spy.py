"""Counts the rows that this process really computes, whatever the report says."""

import os

import numpy as np

rows = []


def see(x):
    backend = os.environ["KERAS_BACKEND"]
    if backend == "torch":
        if not x.is_meta:
            rows.append(len(x))
        return x
    if backend == "jax":
        import jax

        count = x.shape[0]
        jax.debug.callback(lambda: rows.append(count), ordered=True)
        return x
    import tensorflow as tf

    def note(count):
        rows.append(int(count))
        return np.float32(0)

    zero = tf.numpy_function(note, [tf.shape(x)[0]], tf.float32)
    return x + tf.cast(tf.reshape(zero, []), x.dtype)


def layer(keras):
    class Spy(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.supports_masking = True

        def call(self, x):
            return see(x)

        def compute_output_shape(self, shape):
            return shape

    return Spy()
