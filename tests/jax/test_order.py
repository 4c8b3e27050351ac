"""JAX runs computations after Python has gone on, and drops or moves what is pure."""

import jax
import jax.numpy as jnp
import pytest

import halay.jax as hvd
import halay.numpy as plain
from tests.jax.modes import every_mode


def slowly(x):
    """Costly enough that JAX does not run it on the caller's thread."""
    square = jnp.eye(300)
    return x * jax.lax.fori_loop(0, 8, lambda _, product: product @ square, square * x / x)[0, 0]


@pytest.mark.ranks(2)
@every_mode
def test_calls_keep_program_order_and_unused_ones_are_made(mode):
    def calls(x):
        first = hvd.allreduce(slowly(x), op=hvd.Sum)
        hvd.allreduce(x * 10, op=hvd.Sum)
        return first, hvd.allreduce(jnp.float32(100), op=hvd.Sum)

    if hvd.rank() == 0:
        assert mode(calls)(1.0) == (3, 300)
    else:
        assert [hvd.allreduce(x, op=hvd.Sum) for x in (2.0, 20.0, 200.0)] == [3, 30, 300]


@pytest.mark.ranks(2)
def test_calls_from_python_wait_for_compiled_ones():
    step = jax.jit(lambda x: hvd.allreduce(slowly(x) if hvd.rank() == 0 else x, op=hvd.Sum))
    totals = [step(1.0)]
    assert hvd.allreduce(5.0, op=hvd.Sum) == 10
    totals.append(step(2.0))
    assert hvd.allgather_object(hvd.rank()) == [0, 1]
    totals.append(step(3.0))
    assert hvd.broadcast_object(hvd.rank(), 1) == 1
    totals.append(step(4.0))
    hvd.shutdown()
    assert totals == [2, 4, 6, 8]


@pytest.mark.ranks(2)
def test_compiled_calls_take_no_number():
    step = jax.jit(hvd.allreduce)
    with hvd.synchronized():
        step(1.0)
    with pytest.raises(hvd.MismatchError, match="allreduce #1"):
        plain.allreduce([0.0] * (hvd.rank() + 1))


@pytest.mark.ranks(2)
def test_join_comes_after_the_steps_in_flight():
    step = jax.jit(lambda x: hvd.allreduce(slowly(x), op=hvd.Sum))
    totals = [step(1.0) for _ in range(2 + hvd.rank())]
    assert hvd.join() == 1
    assert totals == [2, 2, 1][: 2 + hvd.rank()]
