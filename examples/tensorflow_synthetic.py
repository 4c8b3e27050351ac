"""Measures the images per second at which TensorFlow trains a small residual network on random pixels.

halay run -np 2 python examples/tensorflow_synthetic.py --iterations 50
"""

import argparse
import time
import zlib

import keras
import tensorflow as tf
from keras import layers

import halay.tensorflow as hvd

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
for flag, default, meaning in [
    ("--batch-size", 32, "images in a step, on each rank"),
    ("--image-size", 32, "pixels along a side"),
    ("--width", 16, "channels in the first of three stages; each stage doubles them"),
    ("--blocks", 3, "residual blocks in each stage"),
    ("--warmup", 3, "steps before the clock starts"),
    ("--iterations", 20, "timed steps"),
]:
    parser.add_argument(flag, type=int, default=default, metavar="N", help=f"{meaning} (default: {default})")
options = parser.parse_args()
if min(vars(options).values()) < 1:
    parser.error("every option must be 1 or more")


def convolution(features, channels, stride=1):
    return layers.BatchNormalization()(layers.Conv2D(channels, 3, stride, "same", use_bias=False)(features))


def build_network():
    features = pixels = keras.Input([options.image_size, options.image_size, 3])
    for stage in range(3):
        channels = options.width << stage
        features = layers.ReLU()(convolution(features, channels, stride=2 if stage else 1))
        for _ in range(options.blocks):
            branch = convolution(layers.ReLU()(convolution(features, channels)), channels)
            features = layers.ReLU()(features + branch)
    return keras.Model(pixels, layers.Dense(10)(layers.GlobalAveragePooling2D()(features)))


hvd.init()
keras.utils.set_random_seed(hvd.rank())
images = tf.random.normal([options.batch_size, options.image_size, options.image_size, 3])
labels = tf.random.uniform([options.batch_size], maxval=10, dtype=tf.int32)
model = build_network()
optimizer = keras.optimizers.SGD(0.001)
hvd.broadcast_variables(model.variables, root_rank=0)


@tf.function
def train_step(images, labels):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(images, training=True)))
    gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    return loss


def train(steps):
    for _ in range(steps):
        loss = train_step(images, labels)
    loss.numpy()  # waits for a device that runs behind Python


train(options.warmup)
started = time.perf_counter()
train(options.iterations)
# The job is as slow as its slowest rank.
seconds = max(hvd.allgather_object(time.perf_counter() - started))

if hvd.rank() == 0:
    count = options.iterations * options.batch_size * hvd.size()
    print(f"{count} images on {hvd.size()} ranks in {seconds:.4g} s: {count / seconds:.1f} images/s")
checksum = zlib.crc32(b"".join(weight.numpy().tobytes() for weight in model.trainable_variables))
print(f"rank {hvd.rank()}: weights {checksum:08x}")
