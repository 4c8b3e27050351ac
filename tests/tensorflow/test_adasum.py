"""Adasum as an op, in a tape and around an optimizer, against the paper's formula."""

import numpy as np
import pytest
import tensorflow as tf

import halay.tensorflow as hvd
from tests.adasum.paper import adasum, expected, values
from tests.tensorflow.modes import run
from tests.tensorflow.test_training import assert_equal_to_one_process

pytestmark = pytest.mark.ranks(2)
v1 = tf.compat.v1


@pytest.mark.parametrize("mode", ["eager", "function", "xla", "session"])
def test_the_op_and_its_gradient(mode):
    def function(x, y):
        with tf.GradientTape() as tape:
            tape.watch(y)
            alone = hvd.allreduce(y, op=hvd.Adasum, prescale_factor=2)
        return *hvd.grouped_allreduce([x, y], op=hvd.Adasum), tape.gradient(alone, y, y)

    x, y, grad = run(mode, function, values(hvd.rank()), values(hvd.rank(), (7,)))
    references = [expected([0, 1]), expected([0, 1], (7,)), 2 * expected([0, 1], (7,))]
    assert_equal_to_one_process([x, y, grad], references, 1e-5)


def test_a_tape_combines_each_gradient_and_makes_sparse_ones_dense():
    table, bias = tf.Variable(tf.ones((5, 3))), tf.Variable(tf.ones(7))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.gather(table, tf.range(5)) * values(hvd.rank()))
        loss += tf.reduce_sum(bias * values(hvd.rank(), (7,)))
    grads = hvd.DistributedGradientTape(tape, op=hvd.Adasum).gradient(loss, [table, bias])
    assert_equal_to_one_process(grads, [expected([0, 1]), expected([0, 1], (7,))], 1e-5)


def reference(passes, steps=3):
    """Momentum on |w - target|² / 2, with a velocity for each rank."""
    weight, velocities = np.ones((5, 3)), [0, 0]
    for _ in range(steps):
        ends = [weight, weight]
        for rank in [0, 1] * passes:
            velocities[rank] = 0.9 * velocities[rank] + ends[rank] - values(rank, dtype=np.float64)
            ends[rank] = ends[rank] - 0.125 * velocities[rank]
        weight = weight + adasum([end - weight for end in ends])
    return weight


def momentum(**options):
    return hvd.DistributedOptimizer(v1.train.MomentumOptimizer(0.125, np.float64(0.9)), op=hvd.Adasum, **options)


def distance(weight):
    return tf.nn.l2_loss(weight - values(hvd.rank(), dtype=np.float64))


@pytest.mark.parametrize(("passes", "use_resource"), [(1, True), (1, False), (3, True), (3, False)])
def test_an_optimizer_combines_the_changes_in_a_session(passes, use_resource):
    with tf.Graph().as_default(), v1.Session() as session:
        weight, local, unused = (v1.Variable(np.ones((5, 3)), use_resource=use_resource) for _ in range(3))
        optimizer = momentum(backward_passes_per_step=passes)
        optimizer.register_local_var(local)
        step = v1.train.create_global_step()
        train = optimizer.minimize(distance(weight) + distance(local), step)
        session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        for _ in range(3 * passes):
            session.run(train)
        assert_equal_to_one_process(session.run([weight, unused, step]), [reference(passes), 1, 3 * passes])
        assert len(set(hvd.allgather_object(session.run(local).tobytes()))) == 2


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
def test_an_optimizer_outside_a_session(wrap):
    weight, optimizer = tf.Variable(np.ones((5, 3))), momentum()
    step = wrap(lambda: optimizer.minimize(lambda: distance(weight), var_list=[weight]) and None)
    for _ in range(3):
        step()
    assert_equal_to_one_process([weight], [reference(1)])


def test_what_is_refused():
    with pytest.raises(ValueError, match="average_aggregated_gradients"):
        momentum(average_aggregated_gradients=True)
    with pytest.raises(NotImplementedError, match="convert_to_tensor"):
        hvd.allreduce(tf.IndexedSlices(tf.ones((1, 2)), tf.constant([0])), op=hvd.Adasum)
    with pytest.raises(tf.errors.OpError, match="real floating-point"):
        hvd.allreduce(tf.ones(2, tf.int32), op=hvd.Adasum)
