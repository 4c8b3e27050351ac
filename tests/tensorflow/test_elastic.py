"""The states, and graphs that outlive a change of rank and size."""

import contextlib
import os
import time
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import horovod.tensorflow as hvd
from halay._runtime import current
from tests.tensorflow.modes import assert_same

v1 = tf.compat.v1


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


@pytest.mark.ranks(2)
def test_variables_are_synced_committed_and_restored():
    rank = hvd.rank()
    weights, step = tf.Variable(tf.fill((2, 3), tf.cast(1 + rank, tf.bfloat16))), tf.Variable(rank)
    state = hvd.elastic.TensorFlowState([weights], step=step, losses=[rank])
    state.sync()
    for expected in (1, 2):
        for _ in range(2):
            weights.assign_add(tf.ones_like(weights))
            state.losses.append(0)
            step.assign(9)
            state.restore()
            assert (weights.numpy() == expected).all() and state.losses == [0] and int(step) == 0
        weights.assign_add(tf.ones_like(weights))
        state.commit()
    assert state.step is step


@pytest.mark.ranks(2)
def test_a_session_with_a_finalized_graph_and_half_a_step():
    with tf.Graph().as_default() as graph, v1.Session() as session:
        first = tf.constant(float(hvd.rank()))
        weight, other = v1.Variable(first, use_resource=True), v1.Variable(first, use_resource=False)
        slope = v1.placeholder(tf.float32, [])
        optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0), backward_passes_per_step=2)
        train = optimizer.minimize(slope * weight, var_list=[weight])
        session.run([v1.global_variables_initializer(), other.initializer])
        state = hvd.elastic.TensorFlowState(batch=hvd.rank())
        session.run(v1.local_variables_initializer())
        other.load(5 + hvd.rank())
        graph.finalize()
        hvd.elastic.run(lambda state: None)(state)
        assert session.run([weight, other]) == [0, 5] and state.batch == 0
        session.run(train, {slope: 2 + 4 * hvd.rank()})
        state.commit()
        session.run(train, {slope: 100})
        state.restore()
        state.sync()
        session.run(train, {slope: 1})
        assert session.run(weight) == -5


@pytest.mark.ranks(2)
def test_bad_states_say_so():
    with pytest.raises(TypeError, match="list of variables"):
        hvd.elastic.TensorFlowState([tf.ones(1)])
    with tf.Graph().as_default(), pytest.raises(ValueError, match="needs the session"):
        hvd.elastic.TensorFlowState([v1.Variable(1.0)])
    with pytest.raises(hvd.MismatchError, match=r'"variable 0" has shape \(2,\) here'):
        hvd.elastic.TensorFlowState([tf.Variable(tf.ones(1 + hvd.rank()))]).sync()


@pytest.mark.ranks(2)
def test_a_mismatch_in_a_graph_leaves_run_as_a_mismatch():
    train = hvd.elastic.run(lambda state: tf.function(hvd.allreduce)(tf.ones(1 + hvd.rank())))
    with pytest.raises(hvd.MismatchError, match="has shape"):
        train(hvd.elastic.ObjectState())
    assert not current.session.has_failed_a_call


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("name", "jit_compile"), [(None, False), ("named", False), (None, True)])
def test_an_ended_job_is_worth_a_retry_and_the_graph_runs_in_the_next(name, jit_compile):
    reduce = tf.function(lambda x: hvd.allreduce(x, name=name), jit_compile=jit_compile)
    current.session.abort()  # With no peer to blame.
    with pytest.raises(tf.errors.UnknownError):
        reduce(tf.constant(1.0))
    assert current.session.has_failed_a_call
    hvd.shutdown()
    hvd.init()
    assert reduce(tf.constant(float(hvd.rank()))) == 0.5


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_stall_in_a_graph_leaves_run_with_its_report(jit_compile):
    rank = hvd.rank()
    step = tf.function(lambda x: hvd.allreduce(x, name="late"), jit_compile=jit_compile)
    hvd.shutdown()
    with mock.patch.dict(os.environ, HOROVOD_STALL_SHUTDOWN_TIME_SECONDS="1" if rank == 0 else "0"):
        hvd.init()
    try:
        with pytest.raises(hvd.HorovodInternalError, match=r"\n  rank 1 \(" if rank == 0 else None) as raised:
            hvd.elastic.run(lambda state: time.sleep(3 * rank) or step(tf.ones(1)))(hvd.elastic.ObjectState())
        assert "[[" not in str(raised.value) and "[Op:" not in str(raised.value)  # TensorFlow's note of the node.
    finally:
        hvd.shutdown()
        hvd.init()


def everything(x, shared, local, has_fixed_shapes):
    """Each result depends on the rank or the size."""
    collectives = [lambda x: hvd.broadcast(x, 0)]
    if not has_fixed_shapes:
        collectives += [hvd.allgather, hvd.alltoall, lambda x: hvd.reducescatter(x, op=hvd.Sum)]
        collectives += [lambda x: hvd.allreduce(x, op=hvd.Max)]
    results = []
    for collective in collectives:
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(collective(x) ** 2)
        results.append(tape.gradient(loss, x))
    with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
        loss = tf.reduce_sum(tf.gather(shared, [0, 1]) * local * x)
    tape.register_local_source(local)
    return results + list(map(tf.convert_to_tensor, tape.gradient(loss, [shared, local])))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["function", "xla", "session"])
def test_a_graph_that_was_built_alone_is_right_with_peers(mode):
    x = np.array([1, 2], np.float32) + hvd.rank()

    def variables():
        return [tf.Variable([3.0, 4.0]), tf.Variable([5.0, 6.0])]

    with alone():
        if mode == "session":
            with tf.Graph().as_default():
                results, session = everything(tf.constant(x), *variables(), False), v1.Session()
                session.run(v1.global_variables_initializer())
        else:
            function = tf.function(everything, jit_compile=mode == "xla", autograph=False)
            arguments = (tf.constant(x), *variables(), mode == "xla")

        def run():
            return session.run(results) if mode == "session" else function(*arguments)

        run()
    assert_same(
        list(map(np.array, run())), list(map(np.array, everything(tf.constant(x), *variables(), mode == "xla")))
    )


@pytest.mark.ranks(2)
def test_a_compiled_shape_that_is_out_of_date_raises():
    gather = tf.function(hvd.allgather, jit_compile=True)
    with alone():
        gather(tf.ones(1))
    with pytest.raises(tf.errors.OpError, match="Compile it again|HorovodInternalError"):
        gather(tf.ones(1))
    hvd.shutdown()
    hvd.init()
