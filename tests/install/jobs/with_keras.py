"""`fit` on a share of the rows, against a single process."""

import keras
import numpy as np

import horovod.keras as hvd

hvd.init()
inputs = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")


def fit(rows, seed, optimizer, callbacks):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    model.fit(rows, rows.sum(axis=1), batch_size=len(rows), epochs=3, callbacks=callbacks, verbose=0)
    return model.get_weights()[0]


optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1, momentum=0.5))
callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), hvd.callbacks.MetricAverageCallback()]
weights = fit(inputs[hvd.rank() :: hvd.size()], hvd.rank(), optimizer, callbacks)
np.testing.assert_allclose(weights, fit(inputs, 0, keras.optimizers.SGD(0.1, momentum=0.5), []), atol=1e-5)
print("right on", hvd.cross_size())
