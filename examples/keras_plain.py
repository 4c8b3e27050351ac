"""An ordinary Keras script that knows nothing of ranks. These commands print the same accuracy, up to rounding.

python examples/keras_plain.py
halay run --auto -np 2 python examples/keras_plain.py
"""

import keras
from sklearn.datasets import load_digits

keras.utils.set_random_seed(0)

images, labels = load_digits(return_X_y=True)
images = images.astype("float32") / 16

model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")])
model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(images[:1500], labels[:1500], batch_size=64, epochs=8, verbose=2)

_, accuracy = model.evaluate(images[1500:], labels[1500:], verbose=0)
print(f"accuracy {accuracy:.3f}")
