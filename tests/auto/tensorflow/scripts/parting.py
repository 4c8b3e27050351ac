"""Scripts whose ranks come to differ. Each ends the job's splitting, so each needs a job of its own."""

import keras
import numpy as np
import spy
import tensorflow as tf
from keras import layers

from halay._auto.lockstep import lockstep

# Stands for the clock, or for anything else that differs between processes.
IS_OTHER = lockstep.rank > 0
keras.utils.set_random_seed(4)
X = np.random.normal(size=(6, 48, 5)).astype("float32")


def mlp():
    middle = [layers.Dense(6, "tanh"), layers.BatchNormalization(), layers.Dropout(0.3)]
    return keras.Sequential([keras.Input((5,)), spy.layer(keras), *middle, layers.Dense(5)])


def train(wrap, second_batch=lambda index, x: x, between=lambda index, model: None):
    """The second call comes while the tape holds the first, and its weights change before the second gradient."""
    first, second, optimizer = mlp(), mlp(), keras.optimizers.SGD(0.1)
    optimizer.build(first.trainable_weights + second.trainable_weights)

    @wrap
    def step(x, other):
        with tf.GradientTape(persistent=True) as tape:
            hidden = second(first(x + tf.random.normal(x.shape), training=True), training=True)
            loss = tf.reduce_mean((hidden - second(other, training=True)) ** 2)
        for model in (second, first):
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            between(index, model)
        return loss

    losses = []
    for index, x in enumerate(X):
        losses.append(step(x, second_batch(index, x)))
    return [losses, *first.get_weights(), *second.get_weights()]


def reversed_elsewhere(index, x):
    return x[::-1] if IS_OTHER and index == 2 else x


def batches_in_a_graph():
    return train(tf.function, reversed_elsewhere)


def eager_batches():
    return train(lambda step: step, reversed_elsewhere)


def places():
    stranger = mlp()
    return train(lambda step: step, between=lambda index, _: IS_OTHER and index == 2 and stranger(X[0]))


def weights():
    def nudge(index, model):
        if IS_OTHER and index == 2:
            model.weights[0].assign(model.weights[0] * 1.01)

    return train(lambda step: step, between=nudge)


def labels():
    """Only rank 0's loss counts, so this one stays split."""
    model = mlp()
    model.compile("sgd", "mse")
    model.fit(X.reshape(-1, 5), X.reshape(-1, 5) + IS_OTHER, batch_size=48, verbose=0)
    return model.get_weights()
