"""Named inputs and outputs, a masked RNN, added losses, sample weights, a validation split and callbacks."""

import keras
import numpy as np
import spy
from keras import layers, ops

keras.utils.set_random_seed(0)


class Penalty(layers.Layer):
    def call(self, x):
        self.add_loss(0.001 * ops.sum(x**2))
        return x


words, facts = keras.Input((5,), dtype="int32", name="words"), keras.Input((3,), name="facts")
text = layers.BatchNormalization()(layers.Embedding(12, 4, mask_zero=True)(words))
text = layers.GRU(4, dropout=0.2, return_sequences=True)(text)
table = layers.Dense(4, "tanh", activity_regularizer="l2", kernel_regularizer="l1")(spy.layer(keras)(facts))
joined = Penalty()(layers.concatenate([layers.GlobalAveragePooling1D()(text), table]))
outputs = {"tags": layers.Dense(3, name="tags")(text), "price": layers.Dense(1, name="price")(joined)}
model = keras.Model({"words": words, "facts": facts}, outputs)
losses = {"tags": keras.losses.SparseCategoricalCrossentropy(from_logits=True), "price": "huber"}
model.compile(keras.optimizers.SGD(0.1, momentum=0.5, global_clipnorm=1.0), losses, metrics={"price": ["mae"]})

lengths = np.random.randint(1, 6, (200, 1))
x = {"words": np.random.randint(1, 12, (200, 5)) * (np.arange(5) < lengths), "facts": np.random.rand(200, 3)}
y = {"tags": np.random.randint(0, 3, (200, 5)), "price": np.random.rand(200, 1)}
weights = {"tags": np.random.rand(200, 5), "price": np.random.rand(200)}
callbacks = [
    keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.8),
    keras.callbacks.EarlyStopping(min_delta=10, patience=2, restore_best_weights=True),
]
history = model.fit(
    x, y, sample_weight=weights, batch_size=40, epochs=9, validation_split=0.2, callbacks=callbacks, verbose=0
)
result = [*history.history.values(), *model.get_weights()]
