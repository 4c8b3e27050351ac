"""No seed anywhere. Ranks that drew other numbers would have other batches or weights, and would part."""

import keras
import numpy as np
import spy
import tensorflow as tf

x = tf.random.normal([96, 4]) + tf.random.Generator.from_non_deterministic_state().normal([96, 4])
model = keras.Sequential([spy.layer(keras), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(x, np.random.rand(96), batch_size=48, verbose=0)
data = tf.data.Dataset.from_tensor_slices((x, x[:, 0])).shuffle(96).map(lambda x, y: (x + tf.random.uniform([4]), y))
model.fit(data.batch(48), verbose=0)
result = [tf.function(lambda: tf.random.uniform([]))() for _ in range(2)]
