"""Two models and two optimizers without a graph, with a gradient penalty, which is a second derivative."""

import keras
import numpy as np
import spy
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(2)
real = np.random.normal(1, 0.5, (4, 47, 4)).astype("float32")
generator = keras.Sequential(
    [keras.Input((3,)), spy.layer(keras), layers.Dense(8, "tanh"), layers.BatchNormalization(), layers.Dense(4)]
)
critic = keras.Sequential(
    [keras.Input((4,)), layers.Dense(8, "tanh"), layers.BatchNormalization(), layers.Dropout(0.2), layers.Dense(1)]
)
generator_optimizer, critic_optimizer = keras.optimizers.SGD(0.05), keras.optimizers.SGD(0.02, clipnorm=1.0)
log = []
for batch in real:
    with tf.GradientTape(persistent=True) as tape:
        fake = generator(tf.random.normal([47, 3]), training=True)
        between = (fake + batch) / 2
        with tf.GradientTape() as inner:
            inner.watch(between)
            score = critic(between, training=True) ** 2
        penalty = tf.reduce_mean((tf.norm(inner.gradient(score, between), axis=1) - 1) ** 2)
        generator_loss = tf.reduce_mean(tf.nn.softplus(-critic(fake, training=True)))
        critic_loss = tf.reduce_mean(tf.nn.softplus(-critic(batch, training=True))) - generator_loss
    critic_optimizer.apply(tape.gradient([critic_loss, penalty], critic.trainable_weights), critic.trainable_weights)
    generator_optimizer.apply(tape.gradient(generator_loss, generator.trainable_weights), generator.trainable_weights)
    log.append([generator_loss, critic_loss, penalty])
result = [log, np.concatenate([weight.ravel() for weight in generator.get_weights() + critic.get_weights()])]
