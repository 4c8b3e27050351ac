"""Writes with each of TensorFlow's and Keras's own writers in the working folder, and reads back at once."""

import os

import keras
import numpy as np
import spy
import tensorflow as tf

keras.utils.set_random_seed(0)
x, y = np.random.rand(96, 4).astype("float32"), np.random.rand(96, 1).astype("float32")
data = tf.data.Dataset.from_tensor_slices((x, y)).cache("cached").batch(48)
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), keras.layers.Dropout(0.1), keras.layers.Dense(1)])
model.compile("adam", "mse")
callbacks = [
    keras.callbacks.ModelCheckpoint("epochs/{epoch}.weights.h5", save_weights_only=True),
    keras.callbacks.BackupAndRestore("backup"),
    keras.callbacks.CSVLogger("log.csv", append=True),
]
model.fit(data, epochs=2, callbacks=callbacks, verbose=0)
model.save("model.keras")
model.export("exported", verbose=False)
exported = tf.saved_model.load("exported")
result = [keras.models.load_model("model.keras")(x), exported.serve(x)]
model.load_weights("epochs/1.weights.h5")
result.append(model(x))


class Server(tf.Module):
    def __init__(self):
        self.w = tf.Variable(tf.ones([4, 2]))

    def __call__(self, x):
        return x @ self.w

    @tf.function
    def serve(self, x):
        return self(x) + 1


server = Server()
server.serve(x)  # The trace that this leaves is split.
tf.saved_model.save(server, "module")
restored = tf.saved_model.load("module")
result.append(restored.serve(x))

checkpoint = tf.train.Checkpoint(server=server)
manager = tf.train.CheckpointManager(checkpoint, "checkpoints", max_to_keep=2)
for _ in range(3):
    server.w.assign_add(tf.ones([4, 2]))
    manager.save()
checkpoint.restore(manager.checkpoints[0])
result += [server(x), checkpoint.save_counter.numpy()]

tf.io.gfile.makedirs("notes")
with tf.io.gfile.GFile("notes/draft", "a") as file:
    file.write("1")
tf.io.gfile.rename("notes/draft", "notes/final")
tf.io.write_file("notes/other", "2")
with tf.io.TFRecordWriter("records") as writer:
    writer.write(b"3")
with tf.summary.create_file_writer("summaries").as_default():
    tf.summary.write("loss", 1.0, step=0)
texts = [tf.io.read_file("notes/final"), tf.io.read_file("notes/other"), *tf.data.TFRecordDataset("records")]
numbers = tf.strings.to_number(texts)
# A rank that had read anything else would now have another batch.
result += [numbers, len(os.listdir("summaries")), server(x * tf.reduce_sum(numbers))]
spy.rows.clear()
