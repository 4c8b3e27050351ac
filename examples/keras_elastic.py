"""Keras's fit() in a job that goes on when a worker dies. Kill one of the processes that it names.

KERAS_BACKEND=jax halay run -np 3 --min-np 1 -H localhost:3 python examples/keras_elastic.py
"""

import os

import keras
from sklearn.datasets import load_digits

import halay.keras as hvd

hvd.init()
keras.utils.set_random_seed(hvd.rank())

images, labels = load_digits(return_X_y=True)
images = images.astype("float32") / 16

model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")])
model.compile(
    optimizer=hvd.DistributedOptimizer(keras.optimizers.Adam(0.005)),
    loss="sparse_categorical_crossentropy",
    metrics=["accuracy"],
    jit_compile=keras.backend.backend() == "jax",
)


@hvd.elastic.run
def train(state):
    print(f"Process {os.getpid()} trains as rank {hvd.rank()} of {hvd.size()}", flush=True)
    # The share is chosen in here, because the rank and the size change.
    share = slice(hvd.rank(), 1500 - 1500 % hvd.size(), hvd.size())
    callbacks = [
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
        hvd.elastic.CommitStateCallback(state, batches_per_commit=5),
    ]
    verbose = 2 if hvd.rank() == 0 else 0
    model.fit(images[share], labels[share], initial_epoch=state.epoch, epochs=100, callbacks=callbacks, verbose=verbose)


train(hvd.elastic.KerasState(model, epoch=0, batch=0))

_, accuracy = model.evaluate(images[1500:], labels[1500:], verbose=0)
print(f"Test accuracy: {accuracy:.3f}")
