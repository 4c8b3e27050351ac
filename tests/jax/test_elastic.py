"""JaxState, and compiled functions that outlive a change of rank and size."""

import contextlib
import os
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import halay.jax as hvd
from tests.jax.modes import assert_trees_close, values
from tests.jax.test_order import slowly


@contextlib.contextmanager
def alone():
    rank = hvd.rank()
    hvd.shutdown()
    hvd.init([rank])
    try:
        yield
    finally:
        hvd.shutdown()
        hvd.init()


def tree_of(rank):
    params = {"kernel": jnp.asarray(values(rank, 64, 64)), "bias": jnp.full(3, rank, jnp.bfloat16)}
    key = jax.random.key(rank, impl="rbg")
    return {"params": params, "adam": optax.adam(0.1).init(params), "key": key, "weak": jnp.full(2, 1.0 + rank)}


def assert_is_tree_of(rank, tree):
    expected = tree_of(rank)
    assert jax.tree.map(jax.typeof, tree) == jax.tree.map(jax.typeof, expected)
    assert jax.tree.all(jax.tree.map(lambda one, other: bool((one == other).all()), tree, expected))


@pytest.mark.ranks(2)
def test_a_commit_outlives_donation():
    change = jax.jit(
        lambda tree: jax.tree.map(lambda x: x[...] if x.dtype.name[:3] == "key" else x + 1, tree), donate_argnums=0
    )
    state = hvd.elastic.JaxState(tree=tree_of(hvd.rank()), step=hvd.rank())
    state.sync()
    for _ in range(3):
        assert_is_tree_of(0, state.tree)
        assert state.step == 0
        state.tree, state.step = jax.block_until_ready(change(state.tree)), 1
        state.restore()
    change(state.tree)
    with pytest.raises(ValueError, match="was donated"):
        state.commit()
    state.restore()
    assert_is_tree_of(0, state.tree)


@pytest.mark.ranks(2)
def test_a_structure_may_change_and_keeps_its_own_functions():
    def own(x):
        return x

    state = hvd.elastic.JaxState(
        call=jax.tree_util.Partial(own, jnp.ones(1) * hvd.rank()), log=[jnp.ones(1)], late=None
    )
    if hvd.rank() == 0:
        state.log.append({"loss": jnp.ones(2)})
        state.late = tree_of(0)
    state.sync()
    jax.tree.map(lambda x: x.delete(), state.late)
    state.restore()
    assert state.call.func is own and state.call() == 0
    assert_trees_close(state.log, [np.ones(1), {"loss": np.ones(2)}])
    assert_is_tree_of(0, state.late)
    with pytest.raises(hvd.MismatchError, match=r"params\['a'\].* has shape \(2,\) here"):
        hvd.elastic.JaxState(params={"a": jnp.ones(1 + hvd.rank())}).sync()


@pytest.mark.ranks(2)
def test_a_sync_keeps_what_the_ranks_have_accumulated():
    optimizer, params = hvd.DistributedOptimizer(optax.sgd(1.0), backward_passes_per_step=2), jnp.zeros(1)
    state = hvd.elastic.JaxState(optimizer=optimizer.init(params))
    hvd.elastic.run(lambda state: None)(state)
    _, state.optimizer = optimizer.update(jnp.full(1, 2.0 + 4 * hvd.rank()), state.optimizer)
    state.sync()
    assert optimizer.update(jnp.ones(1), state.optimizer)[0] == -5


@pytest.mark.ranks(2)
def test_a_step_that_fails_in_flight_is_not_committed():
    step = jax.jit(lambda x: hvd.allreduce(slowly(x)) + 1)
    state = hvd.elastic.JaxState(x=jnp.float32(1), steps=0)
    if hvd.rank() == 0:
        with pytest.raises(hvd.HorovodInternalError, match="called shutdown"), hvd.synchronized():
            state.x, state.steps = step(state.x), 1
            state.commit()
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            step(1.0)
        state.restore()
    hvd.shutdown()
    hvd.init()
    assert (step(state.x), state.steps) == (2, 0)


@pytest.mark.ranks(2)
def test_run_raises_the_mismatch_of_a_last_step():
    step = jax.jit(lambda x: hvd.allreduce(slowly(x[0]) * x))
    with pytest.raises(hvd.MismatchError, match="has shape"):
        hvd.elastic.run(lambda state: step(jnp.ones(1 + hvd.rank())))(hvd.elastic.JaxState())


@pytest.mark.ranks(2)
def test_what_was_traced_alone_is_right_with_peers_or_raises():
    x = jnp.full(1, 1.0 + hvd.rank())
    gathered = jax.jit(lambda x: hvd.allgather(x) * hvd.size())
    gradient = jax.jit(jax.grad(lambda x: hvd.broadcast(x, 0).sum()))
    with alone():
        gathered(x)
        ahead = gradient.lower(x).compile()
        update = jax.jit(lambda x: hvd.allreduce_gradients().update(x, ())[0]).lower(x).compile()
    assert gathered(x).tolist() == [2, 4] and gradient(x) == 1 - hvd.rank() and update(x) == 1.5
    with pytest.raises(Exception, match="compiled for rank 0 of 1"), hvd.synchronized():
        ahead(x)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_stall_in_a_compiled_step_keeps_its_report():
    rank = hvd.rank()
    step = jax.jit(lambda x: hvd.allreduce(x, name="late"))
    hvd.shutdown()
    with mock.patch.dict(os.environ, HOROVOD_STALL_SHUTDOWN_TIME_SECONDS="1" if rank == 0 else "0"):
        hvd.init()
    try:
        with pytest.raises(hvd.HorovodInternalError, match=r"\n  rank 1 \(" if rank == 0 else None):
            hvd.elastic.run(lambda state: time.sleep(3 * rank) or step(1.0))(hvd.elastic.JaxState())
    finally:
        hvd.shutdown()
        hvd.init()
