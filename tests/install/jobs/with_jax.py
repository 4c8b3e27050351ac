"""A step of Optax under `jit`."""

import jax
import jax.numpy as jnp
import optax

import halay.jax as hvd

hvd.init()
optimizer = hvd.DistributedOptimizer(optax.sgd(1.0))


@jax.jit
def step(weights):
    gradient = jax.grad(lambda weights: (weights**2).sum() * (hvd.rank() + 1))(weights)
    return optimizer.update(gradient, optimizer.init(weights))[0]


assert step(jnp.array([1.0, 2.0])).tolist() == [-3.0, -6.0]
print("right on", hvd.cross_size())
