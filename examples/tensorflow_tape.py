"""Trains a classifier of handwritten digits in a TensorFlow 2 loop.

halay run -np 2 python examples/tensorflow_tape.py
"""

import zlib

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

import halay.tensorflow as hvd

hvd.init()

images, labels = load_digits(return_X_y=True)
images = (images / 16).astype(np.float32)
held_out = np.arange(len(labels)) % 5 == 0
batches = (
    tf.data.Dataset.from_tensor_slices((images[~held_out], labels[~held_out]))
    .shard(hvd.size(), hvd.rank())
    .shuffle(2000, seed=hvd.rank())
    .repeat()
    .batch(32)
)

keras.utils.set_random_seed(hvd.rank())
model = keras.Sequential([keras.Input([64]), keras.layers.Dense(64, "relu"), keras.layers.Dense(10)])
optimizer = keras.optimizers.Adam(0.01)
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

# Each rank drew its own weights. All start from those of rank 0.
hvd.broadcast_variables(model.variables, root_rank=0)


@tf.function
def train_step(batch_images, batch_labels):
    with tf.GradientTape() as tape:
        loss = cross_entropy(batch_labels, model(batch_images, training=True))
    # This tape's gradients are the average over the ranks.
    gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))


# A count of steps, because shards may differ in length and every rank must take part in every step.
for batch in batches.take(300):
    train_step(*batch)

accuracy = np.mean(np.argmax(model(images[held_out]), axis=1) == labels[held_out])
checksum = zlib.crc32(b"".join(weight.tobytes() for weight in model.get_weights()))
print(f"rank {hvd.rank()}: accuracy {accuracy:.3f}, weights {checksum:08x}")
