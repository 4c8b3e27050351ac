"""A tape's gradients: eager, in a graph, and under XLA."""

import tensorflow as tf

import horovod.tensorflow as hvd

hvd.init()
weights = tf.Variable([1.0, 2.0] if hvd.rank() == 0 else [0.0, 0.0])
hvd.broadcast_variables([weights], root_rank=0)


def gradient():
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(weights**2) * (hvd.rank() + 1)
    return hvd.DistributedGradientTape(tape).gradient(loss, [weights])[0]


for function in (gradient, tf.function(gradient), tf.function(gradient, jit_compile=True)):
    assert function().numpy().tolist() == [3.0, 6.0]
print("right on", hvd.cross_size())
