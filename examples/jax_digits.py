"""Trains a small network on scikit-learn's digits, with JAX and Optax.

halay run -np 2 python examples/jax_digits.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import halay.jax as hvd

EPOCHS, BATCH = 10, 32

hvd.init()

images, labels = load_digits(return_X_y=True)
images = images.astype(np.float32) / 16
shuffled = np.random.default_rng(0).permutation(len(images))
test, train = shuffled[:300], shuffled[300:]


def predict(params, x):
    return jax.nn.relu(x @ params["hidden"] + params["bias"]) @ params["out"]


def loss_of(params, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(predict(params, x), y).mean()


first, second = jax.random.split(jax.random.key(hvd.rank()))
params = {
    "hidden": jax.random.normal(first, (64, 64)) / 8,
    "bias": jnp.zeros(64),
    "out": jax.random.normal(second, (64, 10)) / 8,
}
# All ranks start from rank 0's weights, and apply the average of their gradients.
params = hvd.broadcast(params, root_rank=0)
optimizer = hvd.DistributedOptimizer(optax.adam(0.01))
state = optimizer.init(params)


@jax.jit
def step(params, state, x, y):
    loss, grads = jax.value_and_grad(loss_of)(params, x, y)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, hvd.allreduce(loss)


# Every rank takes the same number of steps, each on rows of its own.
steps = len(train) // (hvd.size() * BATCH)
for epoch in range(EPOCHS):
    order = np.random.default_rng(epoch).permutation(train)[: steps * hvd.size() * BATCH]
    for rows in order.reshape(hvd.size(), steps, BATCH)[hvd.rank()]:
        params, state, loss = step(params, state, images[rows], labels[rows])
    if hvd.rank() == 0:
        accuracy = np.mean(predict(params, images[test]).argmax(1) == labels[test])
        print(f"epoch {epoch + 1}: loss {loss:.3f}, test accuracy {accuracy:.3f}")
