"""Other ways into `fit`, one to a function."""

import keras
import numpy as np
import spy
import tensorflow as tf
from keras import layers, ops

keras.utils.set_random_seed(6)
X, Y = np.random.rand(144, 5).astype("float32"), np.random.randint(0, 2, 144)


def classifier(*middle, **options):
    model = keras.Sequential([spy.layer(keras), layers.Dense(6, "tanh"), *middle, layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.SGD(0.2), "binary_crossentropy", metrics=["accuracy"], **options)
    return model


def fitted(model, *data, **options):
    return [*model.fit(*data, epochs=2, verbose=0, **options).history.values(), *model.get_weights()]


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[index::3], Y[index::3]


def py_dataset():
    return fitted(classifier(), Batches(), class_weight={0: 1.0, 1: 3.0})


def generator():
    batches = ((X[index % 3 :: 3], Y[index % 3 :: 3]) for index in range(99))
    return fitted(classifier(layers.Dropout(0.2), run_eagerly=True), batches, steps_per_epoch=3)


def several_steps_at_once():
    return fitted(classifier(layers.BatchNormalization(), steps_per_execution=2), X, Y, batch_size=36)


def on_batch():
    model = classifier(layers.Dropout(0.2))
    losses = [model.train_on_batch(X[index::3], Y[index::3]) for index in range(3)]
    return [losses, model.test_on_batch(X, Y), model.predict_on_batch(X)]


class Sampling(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, mean):
        return mean + keras.random.normal(ops.shape(mean), seed=self.seeds)


class Autoencoder(keras.Model):
    def __init__(self):
        super().__init__()
        inputs = keras.Input((5,))
        mean = layers.Dense(2)(spy.layer(keras)(inputs))
        self.encoder, self.decoder = keras.Model(inputs, [mean, Sampling()(mean)]), layers.Dense(5)

    def train_step(self, x):
        with tf.GradientTape() as tape:
            mean, code = self.encoder(x)
            loss = tf.reduce_mean((self.decoder(code) - x) ** 2) + tf.reduce_mean(mean**2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"error": loss}


def own_train_step():
    model = Autoencoder()
    model.compile(keras.optimizers.SGD(0.1))
    return fitted(model, X, batch_size=48)


def attention():
    inputs = keras.Input((5,))
    x = layers.Dense(4)(layers.Reshape((5, 1))(spy.layer(keras)(inputs)))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2, dropout=0.2)(x, x, use_causal_mask=True))
    model = keras.Model(inputs, layers.Dense(1)(layers.Bidirectional(layers.LSTM(3, recurrent_dropout=0.2))(x)))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return fitted(model, X, Y, batch_size=48)


def compiled():
    model = keras.Sequential([layers.Dense(6, "tanh"), layers.Dropout(0.4), layers.GaussianNoise(1), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=True)
    return [*fitted(model, X, Y, batch_size=48), model.predict(X, verbose=0)]


def augmentation():
    changes = [layers.RandomFlip("horizontal"), layers.RandomRotation(0.1), layers.RandomZoom(0.1)]
    model = classifier(layers.Reshape((2, 3, 1)), keras.Sequential(changes), layers.Flatten())
    return fitted(model, X, Y, batch_size=48)


def mixed_precision():
    keras.mixed_precision.set_global_policy("mixed_float16")
    return fitted(classifier(layers.BatchNormalization(), layers.Dropout(0.2)), X, Y, batch_size=48)
