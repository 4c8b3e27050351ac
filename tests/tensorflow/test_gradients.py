"""Each collective's gradient against that of one process, which computes every rank's loss."""

import numpy as np
import pytest
import tensorflow as tf

import halay.tensorflow as hvd
from tests.tensorflow.modes import MODES, UNCOMPILED, run

pytestmark = pytest.mark.ranks(2)

# The collective, what rank r gets from the stacked inputs, and Horovod's scale on two ranks.
CASES = {
    "sum": (lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=3), lambda s, r: 3 * tf.reduce_sum(s, 0), 1),
    "average": (lambda x: hvd.allreduce(x, name="named"), lambda s, r: tf.reduce_mean(s, 0), 1),
    "max": (lambda x: hvd.allreduce(x, op=hvd.Max, postscale_factor=2), lambda s, r: 2 * tf.reduce_max(s, 0), 1),
    "product": (lambda x: hvd.allreduce(x, op=hvd.Product), lambda s, r: s[0] * s[1], 1),
    "allgather": (hvd.allgather, lambda s, r: tf.concat([s[0], s[1]], 0), 0.5),
    "broadcast": (lambda x: hvd.broadcast(x, 1), lambda s, r: s[1], 0.5),
    "alltoall": (hvd.alltoall, lambda s, r: tf.reshape(s[:, 2 * r : 2 * r + 2], (4, 3)), 1),
    "reducescatter": (hvd.reducescatter, lambda s, r: tf.reduce_mean(s, 0)[2 * r : 2 * r + 2], 2),
    "scattered min": (
        lambda x: hvd.reducescatter(x, op=hvd.Min),
        lambda s, r: tf.reduce_min(s, 0)[2 * r : 2 * r + 2],
        2,
    ),
}
STACKED = np.random.default_rng(0).integers(-2, 3, (2, 4, 3)).astype(np.float64)


def loss(output, rank):
    return tf.reduce_sum(tf.sin(output + rank))


def gradient(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x)


def expected(name, order=1):
    _, reference, scale = CASES[name]

    def total(stacked):
        return sum(loss(reference(stacked, rank), rank) for rank in range(2))

    function = total if order == 1 else lambda stacked: tf.reduce_sum(gradient(total, stacked) ** 2)
    return np.asarray(tf.convert_to_tensor(gradient(function, tf.constant(STACKED))))[hvd.rank()] * scale


@pytest.mark.parametrize("mode", MODES)
def test_every_gradient(mode):
    def gradients(x):
        return {name: gradient(lambda x, f=case[0]: loss(f(x), hvd.rank()), x) for name, case in CASES.items()}

    for name, found in run(mode, gradients, STACKED[hvd.rank()]).items():
        np.testing.assert_allclose(found, expected(name), atol=1e-12, err_msg=name)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_tape_outside_the_function(jit_compile):
    @tf.function(jit_compile=jit_compile, autograph=False)
    def losses(x):
        return tf.add_n([loss(case[0](x), hvd.rank()) for case in CASES.values()])

    for _ in range(3):
        found = gradient(losses, tf.constant(STACKED[hvd.rank()]))
        np.testing.assert_allclose(found, sum(map(expected, CASES)), atol=1e-12)


@pytest.mark.parametrize("mode", ["eager", "function", "xla"])
def test_a_second_derivative(mode):
    def second(x):
        return gradient(lambda x: tf.reduce_sum(gradient(lambda x: loss(CASES["sum"][0](x), hvd.rank()), x) ** 2), x)

    np.testing.assert_allclose(run(mode, second, STACKED[hvd.rank()]), expected("sum", order=2), atol=1e-9)


@pytest.mark.parametrize("mode", UNCOMPILED)
def test_ragged_gradients(mode):
    me = hvd.rank()

    def gradients(x):
        weights = tf.range(5, dtype=x.dtype)
        return [
            gradient(lambda x: tf.reduce_sum(hvd.allgather(x)), x),
            gradient(lambda x: tf.reduce_sum(hvd.grouped_allgather([tf.range(2), x])[1] * weights), x),
            gradient(lambda x: tf.reduce_sum(hvd.alltoall(x, [[2, 0], [1, 1]][me])[0]) * (me + 1), x),
        ]

    found = [result.tolist() for result in run(mode, gradients, np.ones(2 + me))]
    assert found == [[[1, 1], [0, 1], [1, 1]], [[1, 1, 1], [2, 3, 4], [1, 2, 0]]][me]


@pytest.mark.parametrize("mode", ["function", "xla", "session"])
def test_gradients_through_branches_and_loops(mode):
    def function(x):
        def body(index, y):
            return index + 1, tf.cond(index < 2, lambda: hvd.allreduce(y, op=hvd.Sum), lambda: hvd.broadcast(y, 0))

        y = tf.while_loop(lambda index, _: index < 3, body, (0, x), maximum_iterations=3)[1]
        return y, tf.gradients(y, x)[0]

    value, grad = run(mode, function, np.array([hvd.rank() + 1.0]))
    assert (value.tolist(), grad.tolist()) == ([6], [2])
