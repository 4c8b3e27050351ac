"""Trains a classifier of handwritten digits in a tf.compat.v1 session.

halay run -np 2 python examples/tensorflow_session.py
"""

import zlib

import numpy as np
import tensorflow.compat.v1 as tf
from sklearn.datasets import load_digits

import halay.tensorflow as hvd

tf.disable_eager_execution()
hvd.init()

images, labels = load_digits(return_X_y=True)
images = (images / 16).astype(np.float32)
held_out = np.arange(len(labels)) % 5 == 0
own_rows = np.flatnonzero(~held_out)[hvd.rank() :: hvd.size()]


def dense(inputs, units, name):
    kernel = tf.get_variable(f"{name}/kernel", [inputs.shape[1], units])
    return inputs @ kernel + tf.get_variable(f"{name}/bias", initializer=tf.zeros(units))


tf.set_random_seed(hvd.rank())
batch_images = tf.placeholder(tf.float32, [None, 64])
batch_labels = tf.placeholder(tf.int64, [None])
logits = dense(tf.nn.relu(dense(batch_images, 64, "hidden")), 10, "output")
loss = tf.losses.sparse_softmax_cross_entropy(batch_labels, logits)

# This optimizer applies the average of the ranks' gradients.
train_op = hvd.DistributedOptimizer(tf.train.AdamOptimizer(0.01)).minimize(loss)

generator = np.random.default_rng(hvd.rank())
# Each rank draws its own weights. The hook replaces them with those of rank 0.
with tf.train.MonitoredTrainingSession(hooks=[hvd.BroadcastGlobalVariablesHook(root_rank=0)]) as session:
    for _ in range(300):
        rows = generator.choice(own_rows, 32)
        session.run(train_op, {batch_images: images[rows], batch_labels: labels[rows]})
    scores, weights = session.run([logits, tf.trainable_variables()], {batch_images: images[held_out]})

accuracy = np.mean(scores.argmax(axis=1) == labels[held_out])
checksum = zlib.crc32(b"".join(weight.tobytes() for weight in weights))
print(f"rank {hvd.rank()}: accuracy {accuracy:.3f}, weights {checksum:08x}")
