"""A subclassed model under tf.function, with accumulation, clipping, a schedule and a contrastive term."""

import keras
import numpy as np
import spy
import tensorflow as tf

keras.utils.set_random_seed(1)
random = np.random.default_rng(0)
x, y = random.normal(size=(193, 6)).astype("float32"), random.integers(0, 3, 193)
data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(200).batch(48)


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden = keras.layers.Dense(8, activation="tanh", kernel_regularizer="l2")
        self.norm, self.drop = keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)
        self.head, self.unused = keras.layers.Dense(3), keras.layers.Dense(2)

    def call(self, x):
        features = self.drop(self.norm(self.hidden(spy.see(x))))
        return {"logits": self.head(features), "features": features, "unused": self.unused(features)}


model = Net()
model(x[:1])
rate = keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.9)
optimizer = keras.optimizers.SGD(rate, momentum=0.9, weight_decay=0.1, gradient_accumulation_steps=2)
accuracy = keras.metrics.SparseCategoricalAccuracy()


@tf.function(reduce_retracing=True)
def step(x, y):
    with tf.GradientTape() as tape:
        out = model(x + tf.random.normal(tf.shape(x), stddev=0.1), training=True)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, out["logits"])) + sum(model.losses)
        loss += 0.1 * tf.reduce_logsumexp(out["features"] @ tf.transpose(out["features"]) / 8)
    grads, norm = tf.clip_by_global_norm(tape.gradient(loss, model.trainable_variables), 0.5)
    optimizer.apply_gradients(
        [pair for pair in zip(grads, model.trainable_variables, strict=True) if pair[0] is not None]
    )
    accuracy.update_state(y, out["logits"])
    return loss, norm


log = [step(*batch) for _ in range(3) for batch in data]
result = [log, accuracy.result(), *model.get_weights()]
