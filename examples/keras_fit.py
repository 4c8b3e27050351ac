"""Keras's fit() on scikit-learn's digits, with any back end.

KERAS_BACKEND=jax halay run -np 2 python examples/keras_fit.py
"""

import keras
from sklearn.datasets import load_digits

import halay.keras as hvd

hvd.init()
keras.utils.set_random_seed(hvd.rank())

images, labels = load_digits(return_X_y=True)
images = images.astype("float32") / 16
# Every rank must take the same number of steps, so the shares are equal.
share = slice(hvd.rank(), 1500 - 1500 % hvd.size(), hvd.size())

model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")])
rate = 0.005 * hvd.size()
model.compile(
    optimizer=hvd.DistributedOptimizer(keras.optimizers.Adam(rate)),
    loss="sparse_categorical_crossentropy",
    metrics=["accuracy"],
    jit_compile=keras.backend.backend() == "jax",
)
callbacks = [
    hvd.callbacks.BroadcastGlobalVariablesCallback(0),
    hvd.callbacks.MetricAverageCallback(),
    hvd.callbacks.LearningRateWarmupCallback(rate, warmup_epochs=2),
]
model.fit(images[share], labels[share], epochs=8, callbacks=callbacks, verbose=2 if hvd.rank() == 0 else 0)

_, accuracy = model.evaluate(images[1500:], labels[1500:], verbose=0)
print(f"Test accuracy: {accuracy:.3f}")
