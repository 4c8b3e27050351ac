"""Each derivative is compared with that of one process, which holds all ranks' inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import halay.jax as hvd
from tests.jax.modes import assert_trees_close, eager, jit, values


def _everywhere(function):
    return lambda xs: [function(xs)] * len(xs)


def _shares(function):
    return lambda xs: jnp.array_split(function(xs), len(xs))


def _exchange(xs):
    return [jnp.concatenate([jnp.split(x, len(xs))[rank] for x in xs]) for rank in range(len(xs))]


# The collective, all ranks' results from all inputs, the rows, and the power of the size that scales the gradient.
CASES = {
    "average": (lambda x: hvd.allreduce(x, prescale_factor=2), _everywhere(lambda xs: 2 * xs.mean(0)), 2, 0),
    "max": (lambda x: hvd.allreduce(x, op=hvd.Max, postscale_factor=2), _everywhere(lambda xs: 2 * xs.max(0)), 2, 0),
    "product": (lambda x: hvd.allreduce(x, op=hvd.Product), _everywhere(lambda xs: xs.prod(0)), 2, 0),
    "allgather": (hvd.allgather, _everywhere(jnp.concatenate), 2, -1),
    "broadcast": (lambda x: hvd.broadcast(x, 1), _everywhere(lambda xs: xs[1]), 2, -1),
    "alltoall": (hvd.alltoall, _exchange, 6, 0),
    "scatter sum": (lambda x: hvd.reducescatter(x, op=hvd.Sum), _shares(lambda xs: xs.sum(0)), 4, 1),
    "scatter average": (hvd.reducescatter, _shares(lambda xs: xs.mean(0)), 3, 1),
    "scatter min": (lambda x: hvd.reducescatter(x, op=hvd.Min), _shares(lambda xs: xs.min(0)), 2, 1),
}


def _loss(y, rank):
    return (rank + 1) * (y**3).sum()


def _joint_loss(reference):
    return lambda xs: sum(_loss(y, rank) for rank, y in enumerate(reference(xs)))


def _inputs(rows, seed=0):
    return np.stack([values(seed + rank, rows, 2) for rank in range(hvd.size())])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("case", CASES)
def test_first_derivatives(case):
    collective, reference, rows, power = CASES[case]
    rank, xs, directions = hvd.rank(), _inputs(rows), _inputs(rows, seed=10)

    @jax.jit
    def expected(xs):
        grads = jax.grad(_joint_loss(reference))(xs)
        return grads[rank] * 3.0**power, jax.jvp(reference, (xs,), (directions,))[1][rank]

    def derivatives(x):
        return jax.grad(lambda x: _loss(collective(x), rank))(x), jax.jvp(collective, (x,), (directions[rank],))[1]

    assert_trees_close(jax.jit(derivatives)(xs[rank]), expected(xs))
    if case in ("max", "allgather", "alltoall"):
        assert_trees_close(derivatives(xs[rank]), expected(xs))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("case", ["average", "product", "allgather", "broadcast", "alltoall", "scatter average"])
def test_second_derivatives(case):
    collective, reference, rows, power = CASES[case]
    rank, xs, directions = hvd.rank(), _inputs(rows), _inputs(rows, seed=10)
    gradient = jax.grad(lambda x: _loss(collective(x), rank))

    @jax.jit
    def products(x):
        return jax.jvp(gradient, (x,), (directions[rank],))[1], jax.vjp(gradient, x)[1](directions[rank])[0]

    exact = jax.jit(lambda xs: jax.jvp(jax.grad(_joint_loss(reference)), (xs,), (directions,))[1][rank])(xs)
    # Reverse over reverse scales twice, except that the allgather in reducescatter's gradient undoes one.
    assert_trees_close(products(xs[rank]), (exact * 2.0**power, exact * 2.0 ** min(power, 2 * power)))


@pytest.mark.ranks(2)
def test_ragged_gradients():
    rank = hvd.rank()
    grad = jax.grad(lambda x: (hvd.allgather(x) * jnp.arange(3.0) * (rank + 1)).sum())(jnp.ones(rank + 1))
    assert grad.tolist() == [[0], [1.5, 3]][rank]
    # Rank 0 receives equal parts and rank 1 doesn't. Rank 0's last row is not sent.
    grad = jax.grad(lambda x: hvd.alltoall(x, [[1, 1], [1, 2]][rank])[0].sum() * (rank + 1))(jnp.ones(3))
    assert grad.tolist() == [[1, 2, 0], [1, 2, 2]][rank]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [eager, jit])
def test_ranks_may_use_different_leaves(mode):
    def loss(a, b):
        return hvd.allreduce((a, b, jnp.int32(1)), op=hvd.Sum)[hvd.rank()] * (hvd.rank() + 2)

    assert mode(jax.grad(loss, (0, 1)))(1.0, 1.0) == (2, 3)


@pytest.mark.ranks(2)
def test_gradients_through_scan_cond_checkpoint_and_vmap():
    def network(mean, x):
        @jax.checkpoint
        def layer(x, flag):
            return jax.lax.cond(flag, lambda x: x * jnp.sin(mean(x)), jnp.cos, x), None

        return jax.lax.scan(layer, x, jnp.array([True, False, True]))[0].sum()

    xs = _inputs(3)
    found = jax.jit(jax.vmap(jax.grad(lambda x: network(hvd.allreduce, x))))(xs[hvd.rank()])
    assert_trees_close(found, jax.jit(jax.grad(lambda xs: network(lambda x: x.mean(0), xs)))(xs)[hvd.rank()])
