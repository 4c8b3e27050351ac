"""What cannot be split, on any back end."""

import keras
import numpy as np
from keras import layers, ops

from halay._auto.lockstep import lockstep

keras.utils.set_random_seed(7)
X, Y = np.random.rand(96, 5).astype("float32"), np.random.rand(96, 1).astype("float32")


def fitted(layer, y):
    # The zeros hide at first what the layer does.
    model = keras.Sequential([keras.Input((5,)), layers.Dense(4), layer, layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(X, y, batch_size=32, shuffle=False, verbose=0)
    return model.get_weights()


def rows_that_mix():
    return fitted(layers.Lambda(lambda x: x - ops.mean(x, 0), output_shape=(4,)), Y)


def different_labels():
    """The rank stands for anything that differs between processes."""
    return fitted(layers.Dropout(0.2), Y + lockstep.rank * (np.arange(96) > 40)[:, None])
