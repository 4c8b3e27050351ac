import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import halay.jax as hvd
from tests.jax.modes import every_mode, jit, staged
from tests.jax.test_order import slowly
from tests.launch.jobs import output_of, python, run


def assert_usable():
    assert jax.jit(lambda x: hvd.allreduce(x, op=hvd.Sum))(1.0) == hvd.allreduce(1.0, op=hvd.Sum) == hvd.size()


@pytest.mark.ranks(2)
@every_mode
def test_a_mismatch_names_the_leaf_and_the_job_goes_on(mode):
    tree = {"bias": jnp.ones(2), "dense": {"kernel": jnp.ones((2, 3 + hvd.rank()))}}
    for collective in (hvd.allreduce, hvd.allgather, hvd.reducescatter, hvd.alltoall, lambda x: hvd.broadcast(x, 0)):
        with pytest.raises(hvd.MismatchError, match=r"dense/kernel.*3.*rank 1 .*4"), hvd.synchronized():
            mode(collective)(tree)
    assert_usable()


@pytest.mark.ranks(2)
def test_a_failure_in_flight_stops_later_steps_until_python_has_raised_it():
    step = jax.jit(lambda x: hvd.allreduce(slowly(x[0]) * x))
    step(jnp.ones(1 + hvd.rank()))
    with pytest.raises(jax.errors.JaxRuntimeError, match="MismatchError: allreduce.*rank 0 .* has shape"):
        step(jnp.ones(5)).block_until_ready()
    with pytest.raises(hvd.MismatchError, match="has shape"):
        hvd.barrier()
    assert_usable()
    jax.effects_barrier()


@pytest.mark.ranks(2)
def test_different_calls_raise_and_do_not_wait():
    with pytest.raises(hvd.MismatchError, match="called allreduce"), hvd.synchronized():
        hvd.allgather_object(1) if hvd.rank() else jax.jit(lambda x: hvd.allreduce(slowly(x)))(1.0)
    assert_usable()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [jit, staged])
def test_compiled_calls_cannot_be_ragged(mode):
    with pytest.raises(hvd.MismatchError, match="under XLA all ranks need the same"), hvd.synchronized():
        mode(hvd.allgather)(jnp.ones(1 + hvd.rank()))
    with pytest.raises(ValueError, match="cannot take splits under jit"):
        mode(lambda x: hvd.alltoall(x, [1, 2]))(jnp.ones(3))
    with pytest.raises(ValueError, match="cannot take splits under jit"):
        mode(hvd.alltoall)(jnp.ones(3), jnp.array([1, 2]))
    assert_usable()


@pytest.mark.ranks(2)
def test_a_bad_argument_reaches_the_peer():
    for collective, good, bad, message in [
        (hvd.allreduce, {"a": 1.0}, {"a": "text"}, 'leaf "a" is a str'),
        (hvd.allreduce, 1.0, jax.random.key(0), "random key"),
        (hvd.allreduce, 1.0, True, "bool tensor cannot be averaged"),
        (hvd.allgather, [jnp.ones(1)], [1.0], "0-d"),
        (hvd.alltoall, [jnp.ones(2)] * 2, [jnp.ones(2), jnp.ones(4)], "one number of rows"),
        (lambda root: hvd.broadcast(1.0, root), 0, 5, "root_rank is 5"),
    ]:
        with pytest.raises((TypeError, ValueError) if hvd.rank() else hvd.MismatchError, match=message):
            collective(bad if hvd.rank() else good)
    assert_usable()


@pytest.mark.ranks(2)
def test_a_lost_peer_raises_and_the_job_can_start_again():
    step = jax.jit(lambda x: hvd.allreduce(slowly(x)))
    if hvd.rank() == 0:
        with pytest.raises(hvd.HorovodInternalError, match="rank 1 .* called shutdown") as caught, hvd.synchronized():
            step(1.0)
        assert type(caught.value) is hvd.HorovodInternalError
        step(1.0)  # It fails too, unseen, and shutdown() must clear that.
    hvd.shutdown()
    hvd.init()
    assert step(float(hvd.rank() + 1)) == 1.5


@pytest.mark.ranks(2)
def test_an_interrupt_passes_through_a_compiled_call(tmp_path):
    step, x = jax.jit(hvd.allreduce), jnp.ones(1)
    step(x).block_until_ready()
    if hvd.rank() == 1:
        while not (tmp_path / "interrupted").exists():
            time.sleep(0.01)
        return
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), hvd.synchronized():
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            step(x)
    finally:
        signal.signal(signal.SIGALRM, previous)
        (tmp_path / "interrupted").touch()
    hvd.shutdown()


def job(code):
    prelude = """
        import jax, jax.numpy as jnp, halay.jax as hvd
        hvd.init()
        @jax.jit
        def step(x):
            square = jnp.eye(300) * x
            return hvd.allreduce(jax.lax.fori_loop(0, 8, lambda _, m: m @ square, square)[0, 0], op=hvd.Sum)
        step(1.0).block_until_ready()
    """
    return run("-np", "2", *python(prelude + code))


def test_a_rank_that_ends_finishes_its_steps_and_loads_no_other_framework():
    result = job("""
        totals = [step(1.0) for _ in range(10)]
        if rank == 0:
            print(sum(totals), sorted({"torch", "tensorflow", "keras", "optax"} & sys.modules.keys()))
    """)
    assert result.returncode == 0, result.stderr
    assert output_of(0, result.stdout) == [b"20.0 []"]


def test_a_dead_peer_ends_a_compiled_step():
    result = job("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        hvd.barrier()
        if rank == 1:
            os._exit(0)
        try:
            with hvd.synchronized():
                step(1.0)
        except hvd.HorovodInternalError as error:
            print(error)
    """)
    (line,) = output_of(0, result.stdout)
    assert b"rank 1" in line and b"died" in line


def test_an_interrupt_ends_a_rank_whose_step_can_never_finish():
    result = job("""
        if rank == 0:
            step(1.0)
            raise KeyboardInterrupt
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            hvd.allreduce(1.0, name="another")
        except hvd.HorovodInternalError as error:
            print(error)
    """)
    assert result.returncode != 0
    assert b"rank 0" in output_of(1, result.stdout)[0]
    assert output_of(0, result.stderr, "stderr")[-1] == b"KeyboardInterrupt"


@pytest.mark.ranks(2)
def test_an_integer_that_jax_would_cut_short_is_refused():
    with pytest.raises(ValueError, match="does not fit int32"):
        hvd.broadcast(np.array([2**40 + 1]), 0)
    assert hvd.broadcast(np.array([hvd.rank()]), 1) == 1
