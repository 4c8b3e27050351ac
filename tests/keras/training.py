"""A small problem that the ranks share, and that one process solves whole."""

import numpy as np

from tests.keras.flavours import flavour, hvd, keras

ROWS = 4  # In a rank's batch.


def data(steps=4):
    """Inputs and targets, by step, rank and row."""
    random = np.random.default_rng(0)
    return [random.normal(size=(steps, 2, ROWS, width)).astype("float32") for width in (3, 2)]


def own(arrays):
    return [array[:, hvd.rank()].reshape(-1, array.shape[-1]) for array in arrays]


def joined(arrays):
    return [array.reshape(-1, array.shape[-1]) for array in arrays]


def layers(seed=0):
    def dense(units, offset, **options):
        initializer = keras.initializers.RandomNormal(stddev=0.5, seed=10 * seed + offset)
        return keras.layers.Dense(units, kernel_initializer=initializer, **options)

    return [dense(4, 1, activation="tanh"), dense(2, 2)]


def network(seed=0):
    return keras.Sequential([keras.Input((3,)), *layers(seed)])


def fit(model, optimizer, arrays, batch_size, callbacks=(), epochs=1, **options):
    if optimizer is not None:
        model.compile(optimizer=optimizer, loss="mse", **options)
    model.fit(*arrays, batch_size=batch_size, epochs=epochs, shuffle=False, verbose=0, callbacks=list(callbacks))
    return model


def fit_ranks(optimizer, arrays=None, model=None, **options):
    return fit(model or network(), optimizer, own(arrays or data()), ROWS, **options)


def fit_alone(optimizer, arrays=None, model=None, passes=1, **options):
    return fit(model or network(), optimizer, joined(arrays or data()), 2 * ROWS * passes, **options)


def array(value):
    return np.array(value) if flavour() == "tf_keras" else keras.ops.convert_to_numpy(value).copy()


def state(optimizer):
    return [array(v) for v in (optimizer.variables() if callable(optimizer.variables) else optimizer.variables)]


def flat(model):
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def assert_same(model, expected, tolerance=1e-5):
    first, second = array(hvd.allgather(flat(model)[None]))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, flat(expected), atol=tolerance, equal_nan=False)


def sgd(rate=0.1, **options):
    return keras.optimizers.SGD(rate, **options)


def loss_scaled(optimizer, scale=8.0):
    return keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=scale)
