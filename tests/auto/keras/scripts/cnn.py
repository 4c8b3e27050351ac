"""`fit` of a CNN with augmentation, batch norm and dropout. The last batch has one row."""

import os

import numpy as np
import spy

if os.environ.get("TF_USE_LEGACY_KERAS"):
    import tf_keras as keras
else:
    import keras

layers = keras.layers
keras.utils.set_random_seed(0)
x, y = np.random.rand(193, 8, 8, 1).astype("float32"), np.random.randint(0, 3, 193)
model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        spy.layer(keras),
        layers.GaussianNoise(0.1),
        layers.Conv2D(4, 3, activation="tanh"),
        layers.BatchNormalization(momentum=0.7),
        layers.SpatialDropout2D(0.2),
        layers.Flatten(),
        layers.Dropout(0.3),
        layers.Dense(3, activation="softmax"),
    ]
)
model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(x[:145], y[:145], batch_size=48, epochs=3, validation_data=(x[145:], y[145:]), verbose=0)
scores = model.evaluate(x, y, batch_size=64, verbose=0)
result = [*history.history.values(), scores, model.predict(x, batch_size=64, verbose=0), *model.get_weights()]
