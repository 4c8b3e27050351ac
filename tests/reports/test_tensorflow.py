"""Reports about Horovod's TensorFlow API."""

import concurrent.futures
import time

import numpy as np
import pytest
import tensorflow as tf

import horovod.tensorflow as hvd
from tests.tensorflow.modes import UNCOMPILED, assert_same, run

v1 = tf.compat.v1


def words(rank):
    return np.array([[b"", b"caf\xc3\xa9" * rank], [b"\xff\0", b"rank %d" % rank]], object)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", UNCOMPILED)
def test_strings_are_broadcast(mode):
    """https://github.com/horovod/horovod/issues/2136

    `broadcast` refused `tf.string`.
    """
    for array in (words, lambda rank: words(rank)[1, 1, ...], lambda rank: words(rank)[:0]):
        found = run(mode, lambda x: [hvd.broadcast(x, 1)[tf.newaxis]], array(hvd.rank()))
        assert_same(found, [array(1)[np.newaxis]])


@pytest.mark.ranks(2)
def test_a_model_with_string_variables():
    """https://github.com/horovod/horovod/issues/2211

    One variable of strings kept a script from broadcasting its variables.
    """

    def make():
        return [tf.Variable(float(hvd.rank())), tf.Variable(words(hvd.rank())), tf.Variable(b"%d\0" % hvd.rank())]

    def check(values, root):
        assert [np.array(value, object).tolist() for value in values] == [root, words(root).tolist(), b"%d\0" % root]

    for broadcast in (hvd.broadcast_variables, tf.function(hvd.broadcast_variables)):
        broadcast(variables := make(), 1)
        check([variable.numpy() for variable in variables], 1)
    with tf.Graph().as_default():
        variables = make()
        with v1.train.MonitoredTrainingSession(hooks=[hvd.BroadcastGlobalVariablesHook(1)]) as session:
            check(session.run(variables), 1)
    hvd.elastic.TensorFlowState(variables := make()).sync()
    check([variable.numpy() for variable in variables], 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", UNCOMPILED)
def test_a_group_of_dense_and_sparse_gradients(mode):
    """https://github.com/horovod/horovod/issues/3994

    A grouped allreduce gave its IndexedSlices the dense shapes of the group's other members, or failed for lack of one.
    """

    def function(rows):
        def ones(height, width):
            return tf.IndexedSlices(tf.ones((tf.size(rows), width)), rows, tf.constant([height, width]))

        group = [tf.ones(3), ones(4, 1), tf.ones(()), ones(3, 2)]
        return [tf.convert_to_tensor(total) for total in hvd.grouped_allreduce(group, op=hvd.Sum)]

    dense, tall, scalar, wide = run(mode, function, np.array([[0], [0, 2]][hvd.rank()], np.int32))
    assert (dense.tolist(), scalar) == ([2, 2, 2], 2)
    assert (tall.tolist(), wide.tolist()) == ([[2], [0], [1], [0]], [[2, 2], [0, 0], [1, 1]])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["function", "session"])
def test_the_gradient_of_alltoall_where_the_ranks_build_different_graphs(mode):
    """https://github.com/horovod/horovod/pull/2327

    The gradient's call was named after a `tf.cond`, so it never met its peer if one rank had built more of those.
    """

    def function(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = x
            for _ in range(2 * hvd.rank()):
                y = tf.cond(y[0] > 0, lambda y=y: 2 * y, lambda y=y: y)
            received = tf.cond(y[0] > 0, lambda: hvd.alltoall(y, splits=[1, 2])[0], lambda: y)
            loss = tf.reduce_sum(received) * (hvd.rank() + 1)
        return tape.gradient(loss, x)

    assert run(mode, function, np.ones(3, np.float32)).tolist() == [[1, 2, 2], [4, 8, 8]][hvd.rank()]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compile", [lambda function: function, tf.function], ids=["eager", "function"])
@pytest.mark.parametrize("sparse_as_dense", [True, False])
def test_embeddings_are_trained_after_a_rank_has_joined(compile, sparse_as_dense):
    """https://github.com/horovod/horovod/issues/3471

    Sparse gradients are gathered, and a rank that had run out of data could not take part in that.
    """
    table, scale = tf.Variable(tf.ones((4, 1))), tf.Variable(1.0)

    @compile
    def gradient(rows):
        with tf.GradientTape() as tape:
            loss = scale * tf.reduce_sum(tf.gather(table, rows))
        grads = hvd.DistributedGradientTape(tape, sparse_as_dense=sparse_as_dense).gradient(loss, [table, scale])
        return tf.convert_to_tensor(grads[0])[:, 0], grads[1]

    found = [gradient(tf.constant([hvd.rank(), 3])) for _ in range(1 + hvd.rank())]
    assert hvd.join() == 1
    expected = [([0.5, 0.5, 0, 1], 2), ([0, 0.5, 0, 0.5], 1)]
    assert [(rows.numpy().tolist(), float(scalar)) for rows, scalar in found] == expected[: len(found)]


@pytest.mark.ranks(2)
def test_sessions_in_several_threads():
    """https://github.com/horovod/horovod/issues/1633

    Two graphs give their ops the same names. Horovod's way to run both at once is a name scope for each.
    """

    def build(number):
        with tf.Graph().as_default(), tf.name_scope(f"model_{number}"):
            return hvd.allreduce(tf.constant(10.0**number), op=hvd.Sum)

    def evaluate(number):
        with v1.Session(graph=totals[number].graph) as session:
            time.sleep(0.3 * (number == hvd.rank()))  # Each rank starts with another one.
            return session.run(totals[number])

    totals = [build(0), build(1)]
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        assert list(threads.map(evaluate, [0, 1])) == [2, 20]
