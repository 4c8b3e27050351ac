"""Small loops in other styles, one to a function."""

import keras
import numpy as np
import spy
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(3)
X = tf.constant(np.random.normal(size=(60, 5)), tf.float32)
Y = tf.constant(np.random.normal(size=(60, 2)), tf.float32)


class Linear(tf.Module):
    """It makes its variables in its first call, as in TensorFlow's guides."""

    def __init__(self, width):
        self.width, self.is_built = width, False

    def __call__(self, x):
        if not self.is_built:
            self.w = tf.Variable(tf.random.normal([x.shape[-1], self.width], stddev=0.4))
            self.is_built = True
        return x @ self.w


class Perceptron(tf.Module):
    def __init__(self):
        self.first, self.second = Linear(6), Linear(2)

    def __call__(self, x, training=True):
        x = self.first(spy.see(x))
        if tf.reduce_sum(self.first.w) < 100:  # It needs AutoGraph.
            x = tf.tanh(x)
        mean, variance = tf.nn.moments(x, [0])
        return self.second(tf.nn.dropout((x - mean) / tf.sqrt(variance + 0.1), 0.25 * training))


class Traced(tf.Module):
    def __init__(self):
        self.w = tf.Variable(tf.random.normal([5, 2]))

    @tf.function
    def __call__(self, x):
        return spy.see(x) @ self.w


def mlp(*middle):
    return keras.Sequential([keras.Input((5,)), spy.layer(keras), layers.Dense(6, "tanh"), *middle, layers.Dense(2)])


def descend(model, x=X, **options):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x, **options) - Y) ** 2)
    for variable, grad in zip(model.trainable_variables, tape.gradient(loss, model.trainable_variables), strict=True):
        variable.assign_sub(0.1 * tf.convert_to_tensor(grad))
    return loss


def train(model, wrap=lambda function: function, **options):
    step = wrap(lambda x: descend(model, x, **options))
    return [[step(X * (1 + index / 10)) for index in range(8)], *model.trainable_variables]


def eager_module():
    return train(Perceptron())


def module_in_a_graph():
    return train(Perceptron(), tf.function)


def module_whose_call_is_a_function():
    return train(Traced())


def loop_in_a_graph():
    model = mlp(layers.BatchNormalization(), layers.Dropout(0.5))

    @tf.function
    def epochs():
        for _ in tf.range(8):
            descend(model, training=True)
        return model(X)

    return [epochs(), *model.trainable_variables]


def gradients_of_inputs_and_features():
    inputs = keras.Input((5,))
    features = layers.Dense(4, "tanh")(spy.layer(keras)(inputs))
    model = keras.Model(inputs, [features, layers.Dense(2)(features)])

    def explain(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            features, scores = model(x)
            best = tf.reduce_max(scores, 1) ** 2
        return tape.gradient(best, [x, features])

    return [grad for function in (explain, tf.function(explain)) * 3 for grad in function(X)]


def sparse_gradients():
    model = keras.Sequential([layers.Embedding(9, 3), spy.layer(keras), layers.Flatten(), layers.Dense(2)])
    optimizer, tokens = keras.optimizers.SGD(0.5, clipnorm=0.05), tf.constant(np.random.randint(0, 9, (60, 4)))

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(tokens) - Y) ** 2)
        grads = tape.gradient(loss, model.trainable_weights)
        optimizer.apply(grads, model.trainable_weights)
        return tf.norm(grads[0].values)

    return [[function() for function in (step, tf.function(step)) * 4], *model.get_weights()]


def compiled():
    model = keras.Sequential([keras.Input((5,)), layers.Dense(6, "tanh"), layers.Dropout(0.5), layers.Dense(2)])
    return train(model, tf.function(jit_compile=True), training=True)


def jacobians():
    model = mlp()

    def jacobian(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
        return tape.batch_jacobian(y, x)

    return [jacobian(X), tf.function(jacobian)(X), tf.function(lambda x: tf.gradients(model(x) ** 2, x)[0])(X)]


class Centred(layers.Layer):
    def call(self, x):
        return x - tf.reduce_mean(x, 0)


def rows_that_mix():
    return [*train(mlp(Centred())), *train(mlp(Centred()), tf.function)]


class Keeps(layers.Layer):
    def call(self, x):
        self.energy = tf.reduce_mean(x**2)
        return x


def tensor_in_an_attribute():
    keeper = Keeps()
    return [*train(mlp(keeper)), keeper.energy]


KEPT = []


class Appends(layers.Layer):
    def call(self, x):
        if tf.executing_eagerly():
            KEPT.append(x)
        return x


def tensor_in_a_global():
    return [*train(mlp(Appends())), *KEPT]


class Noisy(layers.Layer):
    def call(self, x):
        return x + np.random.normal(size=x.shape[1:]).astype("float32")


def numpy_noise():
    return [*train(mlp(Noisy())), np.random.random()]


class Static(layers.Layer):
    def call(self, x):
        return tf.reshape(x, [x.shape[0], 6])

    def compute_output_shape(self, shape):
        return shape


def static_batch_size():
    return train(mlp(Static()), tf.function)
