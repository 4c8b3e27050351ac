"""Reports about collectives inside JAX's transformations, most of them met through mpi4jax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.sparse.linalg import cg

import halay.jax as hvd
from tests.jax.modes import assert_trees_close, eager, jit, values

compiled_or_not = pytest.mark.parametrize("mode", [eager, jit])


@pytest.mark.ranks(2)
@compiled_or_not
def test_conjugate_gradients_with_the_rows_spread_over_the_ranks(mode):
    """https://github.com/jax-ml/jax/issues/26087 and https://github.com/mpi4jax/mpi4jax/issues/229

    An allreduce in the product of a linear solver crashed under `jit`, or gave other numbers in each run.
    """

    def solve(target, rows, total):
        return cg(lambda v: total(rows.T @ (rows @ v)) + v, target, tol=1e-7)[0]

    def spread(target):
        return solve(target, values(hvd.rank(), 5, 4) / 4, lambda x: hvd.allreduce(x, op=hvd.Sum))

    def whole(target):
        return solve(target, np.concatenate([values(rank, 5, 4) / 4 for rank in range(2)]), lambda x: x)

    target = jnp.arange(4.0)
    assert_trees_close(mode(spread)(target), whole(target), 1e-4)
    assert_trees_close(mode(jax.grad(lambda x: spread(x)[0]))(target), jax.grad(lambda x: whole(x)[0])(target), 1e-4)


@pytest.mark.ranks(2)
@compiled_or_not
def test_collectives_in_custom_derivatives(mode):
    """https://github.com/jax-ml/jax/issues/11916

    A collective is an effect, and JAX refused those inside `custom_vjp` and `custom_jvp`.
    """
    shared = jax.custom_vjp(lambda x: x)
    shared.defvjp(lambda x: (x, None), lambda _, grad: (hvd.allreduce(grad, op=hvd.Sum),))
    total = jax.custom_jvp(lambda x: hvd.allreduce(x, op=hvd.Sum))
    total.defjvp(lambda xs, tangents: (total(*xs), 10 * tangents[0]))

    def loss(x):
        return total(shared(x) * (hvd.rank() + 1))

    def in_a_loop(x):
        return jax.lax.scan(lambda carry, _: (carry + jax.checkpoint(loss)(x), None), 0.0, length=2)[0]

    assert mode(jax.value_and_grad(loss))(2.0) == (6, 30)
    assert mode(jax.value_and_grad(in_a_loop))(2.0) == (12, 60)


@pytest.mark.ranks(2)
def test_one_rank_compiles_again_while_a_step_is_in_flight():
    """https://github.com/netket/netket/pull/654

    The job deadlocked when a new shape made only one rank compile its function again.
    """
    step = jax.jit(lambda total, batch: total + hvd.allreduce(batch.sum(), op=hvd.Sum))
    total = jnp.zeros(())
    for rows in range(1, 5):
        total = step(total, jnp.ones(rows if hvd.rank() else 1))
    assert total == 4 + 10


@pytest.mark.ranks(2)
def test_the_ranks_share_a_compilation_cache(tmp_path):
    """https://github.com/jax-ml/jax/issues/21159

    A function that calls back into Python had another key in every process, so the cache never served it.
    """
    from jax.experimental.compilation_cache import compilation_cache

    def compile():
        jax.clear_caches()
        return jax.jit(lambda x: hvd.allreduce(x, op=hvd.Sum)).lower(np.float32(0)).compile()

    settings = {"jax_compilation_cache_dir": str(tmp_path), "jax_persistent_cache_min_compile_time_secs": 0}
    before = {name: getattr(jax.config, name) for name in settings}
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        for rank in range(2):
            if rank == hvd.rank():
                total = compile()
            hvd.barrier()
        assert len(list(tmp_path.glob("*-cache"))) == 1
        assert total(np.float32(hvd.rank() + 1)) == 3
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
