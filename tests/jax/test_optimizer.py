import pickle
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import halay.jax as hvd
from halay._api.gradient_options import check_reduction
from halay.jax._gradients import reduce_gradients
from tests.jax.modes import assert_trees_close, eager, jit, values
from tests.launch.jobs import output_of, run

STEPS, BATCH = 30, 12


def train(optimizer, mode=jit, shard=slice(None), passes=1):
    @jax.jit
    @jax.grad
    def gradient(params, x):
        return jnp.mean((jnp.tanh(x @ params["hidden"]) @ params["out"] - x.prod(1)) ** 2)

    @mode
    def step(params, state, x):
        updates, state = optimizer.update(gradient(params, x), state, params)
        return optax.apply_updates(params, updates), state

    params = {"hidden": values(0, 3, 5) - 2.5, "out": values(0, 5)}
    state = optimizer.init(params)
    for batch in np.random.default_rng(0).normal(size=(STEPS, BATCH, 3)).astype(np.float32):
        for x in np.split(batch[shard], passes):
            params, state = step(params, state, x)
    return params, state


def own_rows():
    return slice(hvd.rank(), None, hvd.size())


def clipped_momentum():
    """Unlike Adam, it notices a wrong scale."""
    return optax.chain(optax.clip_by_global_norm(8), optax.sgd(optax.linear_schedule(0.02, 0.001, STEPS), 0.9))


@pytest.mark.ranks(2, 3)
def test_ranks_equal_one_process_on_the_joined_batch():
    expected = train(clipped_momentum())
    found = train(hvd.DistributedOptimizer(clipped_momentum(), gradient_predivide_factor=4), shard=own_rows())
    assert_trees_close(found, expected, 1e-4)
    chained, _ = train(optax.chain(hvd.allreduce_gradients(), clipped_momentum()), shard=own_rows())
    assert_trees_close(chained, expected[0], 1e-4)
    assert len(set(hvd.allgather_object(np.asarray(chained["hidden"]).tobytes()))) == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [eager, jit])
def test_accumulation_equals_one_process(mode):
    optimizer = hvd.DistributedOptimizer(
        clipped_momentum(), backward_passes_per_step=3, average_aggregated_gradients=True
    )
    params, state = train(optimizer, mode, own_rows(), passes=3)
    assert_trees_close((params, state.inner_opt_state), train(clipped_momentum()), 1e-4)
    assert state.gradient_step == STEPS
    assert b"halay" not in pickle.dumps(state)


@pytest.mark.ranks(2)
def test_accumulation_communicates_once_a_step():
    grads = {"w": jnp.ones((), jnp.bfloat16)}
    if hvd.rank() == 1:
        assert hvd.allreduce(grads, op=hvd.Sum)["w"] == 4
        return
    optimizer = hvd.DistributedOptimizer(optax.sgd(1, momentum=0.5), backward_passes_per_step=3, op=hvd.Sum)
    state, updates = optimizer.init(grads), []
    for _ in range(4):
        update, state = jax.jit(optimizer.update)(grads, state)
        updates.append(update["w"])
    assert updates == [0, 0, -4, 0]


@pytest.mark.ranks(3)
def test_a_rank_outside_the_set_keeps_its_gradients_and_gaps_stay():
    reduction = check_reduction(hvd.Average, 1, hvd.Compression.bf16, False, hvd.add_process_set([0, 1]))
    void = np.zeros(2, jax.dtypes.float0)
    missing, grad, kept = reduce_gradients([None, jnp.float32(hvd.rank()), void], reduction)
    assert missing is None and kept is void and grad == [0.5, 0.5, 2][hvd.rank()]


def test_bad_arguments():
    with pytest.raises(TypeError, match="needs an Optax optimizer"):
        hvd.DistributedOptimizer(optax.adam)
    with pytest.raises(ValueError, match="backward_passes_per_step"):
        hvd.DistributedOptimizer(optax.adam(1), backward_passes_per_step=0)


def test_a_missing_package_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "optax", None)
    with pytest.raises(ModuleNotFoundError, match="pip install optax"):
        hvd.allreduce_gradients()
    code = "import sys; sys.modules['jax'] = None; import halay.jax"
    assert b"pip install jax" in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr


@pytest.mark.slow
def test_the_example_learns():
    result = run("-np", "2", sys.executable, Path(__file__).parents[2] / "examples" / "jax_digits.py")
    assert result.returncode == 0, result.stderr
    assert float(re.search(rb"accuracy ([\d.]+)", output_of(0, result.stdout)[-1])[1]) > 0.9
