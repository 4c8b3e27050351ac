"""Pipelines for --split-data. Here the spy counts the samples that are loaded."""

import keras
import numpy as np
import spy
import tensorflow as tf

keras.utils.set_random_seed(5)


def load(name):
    x = tf.sin(tf.strings.to_number(name) * tf.range(1.0, 5.0))
    return {"x": spy.see(x[None])[0]}, tf.cast(x[0] > x[1], tf.int32)


def names(count):
    return tf.data.Dataset.from_tensor_slices([str(number) for number in range(count)])


def fit():
    inputs = keras.Input((4,), name="x")
    model = keras.Model({"x": inputs}, keras.layers.Dense(2)(keras.layers.BatchNormalization()(inputs)))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    data = names(1000).map(load, tf.data.AUTOTUNE).shuffle(300).batch(64).prefetch(1)
    history = model.fit(data, epochs=2, class_weight={0: 1.0, 1: 2.0}, verbose=0)
    return [history.history["loss"], *model.get_weights()]


def loops():
    uneven = names(13).shuffle(13).map(load).batch(4).repeat(2).skip(1).map(lambda x, y: x["x"] * 2)
    even = names(13).map(load).batch(4, drop_remainder=True)
    take, both_ways = tf.function(lambda batches: next(batches)[0]["x"]), iter(even)
    take(iter(even))
    mixed = [next(both_ways)[0]["x"], take(both_ways), next(both_ways)[0]["x"]]
    return [*mixed, *uneven, *[y for _, y in even.as_numpy_iterator()], np.zeros(1)]
