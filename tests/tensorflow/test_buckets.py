"""Gradients that leave for other hosts while a graph's backward pass still runs."""

import contextlib
import functools
import os
import threading
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import halay.tensorflow as hvd
from halay._engine.execute import Executor
from halay.tensorflow import _buckets
from tests.tensorflow import test_training as training

on_two_ranks = pytest.mark.ranks(2)
with_two_threads = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="`held_until` takes an inter-op thread")


@contextlib.contextmanager
def finished_buckets():
    """Lets them be small. Gives their names so far, and an event for the first."""
    names, is_any, run = [], threading.Event(), Executor.run

    def note(executor, call, *fused):
        run(executor, call, *fused)
        if call.signature.note.startswith("bucket"):
            assert not fused
            names.append(call.signature.names)
            is_any.set()

    with mock.patch.object(Executor, "run", note), mock.patch("halay._plan.buckets._SMALLEST", 1 << 18):
        yield names, is_any


@contextlib.contextmanager
def as_between_hosts(threshold="1"):
    with (
        mock.patch.object(_buckets, "_may_span_hosts", lambda _: True),
        mock.patch.dict(os.environ, HOROVOD_FUSION_THRESHOLD=threshold),
        finished_buckets() as found,
    ):
        yield found


def held_until(event):
    """The identity, whose gradient waits for the event, and is NaN if that never comes."""

    @tf.custom_gradient
    def hold(x):
        def backward(grad):
            # Stateless, so that it has no place in the program order that the buckets keep.
            has_come = tf.numpy_function(lambda _: np.bool_(event.wait(20)), [grad], tf.bool, stateful=False)
            return tf.where(tf.reshape(has_come, []), grad, np.nan)

        return tf.identity(x), backward

    return hold


def chain(weights, hold=tf.identity):
    x = hvd.rank() + 1.0
    for index, weight in enumerate(weights):
        x = hold(x * weight) if index == 0 else x * weight
    return tf.reduce_sum(x)


def layers(count=4):
    return [tf.Variable(tf.ones(1 << 16)) for _ in range(count)]


def gradients(weights, hold=tf.identity):
    with tf.GradientTape() as tape:
        loss = chain(weights, hold)
    return hvd.DistributedGradientTape(tape).gradient(loss, weights)


def check_the_tape(names, is_any):
    weights = layers()
    assert (np.array(tf.function(lambda: gradients(weights, held_until(is_any)))()) == 1.5).all()
    assert names == [("gradient 3",), ("gradient 2",), ("gradient 1",)]


@on_two_ranks
@with_two_threads
def test_a_bucket_arrives_before_the_backward_pass_ends():
    with as_between_hosts("") as found:
        check_the_tape(*found)


@pytest.mark.slow
@on_two_ranks
@pytest.mark.transports("gloo", "mpi")
@with_two_threads
def test_between_real_hosts():
    with finished_buckets() as found:
        check_the_tape(*found)


@on_two_ranks
@with_two_threads
def test_fit_overlaps_too():
    keras = tf.keras
    with as_between_hosts("") as (names, is_any):
        dense = [keras.layers.Dense(256, kernel_initializer="identity") for _ in range(3)]
        hold = keras.layers.Lambda(held_until(is_any), output_shape=(256,))
        model = keras.Sequential([keras.Input((256,)), dense[0], hold, *dense[1:]])
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1))
        model.compile(optimizer, "mse", jit_compile=False, steps_per_execution=2)
        x = np.full((4, 256), hvd.rank() + 1.0, np.float32)
        model.fit(x, 0 * x, batch_size=1, verbose=0)
    assert len(names) == 4 * 2
    weights = np.concatenate([weight.ravel() for weight in model.get_weights()])
    assert np.isfinite(weights).all()
    assert len(set(hvd.allgather_object(weights.tobytes()))) == 1


@on_two_ranks
def test_there_are_none_where_they_gain_nothing():
    weights = layers()
    with finished_buckets() as (names, _):
        tf.function(lambda: gradients(weights))()
    with as_between_hosts("0") as (more, _):
        tf.function(lambda: gradients(weights))()
    assert names == more == []


@on_two_ranks
@pytest.mark.parametrize("compiles", [False, True], ids=["function", "xla"])
def test_one_rank_may_run_a_step_eagerly(compiles):
    weights = layers()
    step = functools.partial(gradients, weights)
    with as_between_hosts("") as (names, _):
        found = tf.function(step, jit_compile=compiles)() if hvd.rank() else step()
    assert (np.array(found) == 1.5).all()
    assert compiles or len(names) == 3  # Where every rank blocks, the executor is passed by.


@on_two_ranks
def test_gradients_need_not_be_tensors():
    weights, optimizer = layers(2), hvd.DistributedOptimizer(tf.keras.optimizers.SGD(1.0))
    grads = [np.full(weight.shape, hvd.rank() + 1, np.float32) for weight in weights]
    with as_between_hosts() as (names, _):
        tf.function(lambda: optimizer.apply_gradients(zip(grads, weights, strict=True)))()
    assert (np.array(weights) == -0.5).all()
    assert len(names) == 1


@on_two_ranks
@pytest.mark.parametrize(
    "check",
    [
        lambda: training.test_a_tape_loop(tf.function),
        lambda: training.test_tape_options({"compression": hvd.Compression.fp16, "sparse_as_dense": True}, 0.1, 2e-3),
        lambda: training.assert_equal_to_one_process(*map(training.train_in_session, (True, False))),
        lambda: training.assert_equal_to_one_process(*map(training.train_in_session, (True, False), (2, 1))),
    ],
    ids=["function", "compressed", "session", "accumulated"],
)
def test_training_equals_one_process(check):
    with as_between_hosts() as (names, _):
        check()
    assert len(names) >= training.STEPS


@on_two_ranks
def test_after_a_mismatch_nothing_is_updated_and_the_job_goes_on():
    def descend(weights):
        for weight, grad in zip(weights, gradients(weights), strict=True):
            weight.assign_sub(grad)

    weights = layers()
    told = "THRESHOLD not set.*THRESHOLD at 300000"
    with as_between_hosts("300000" * hvd.rank()), pytest.raises(tf.errors.FailedPreconditionError, match=told):
        tf.function(lambda: descend(weights))()
    with as_between_hosts() as (names, _):
        uneven = [tf.Variable(tf.ones([1] * hvd.rank())), *weights]
        with pytest.raises(tf.errors.FailedPreconditionError, match='"gradient 0".*shape'):
            tf.function(lambda: descend(uneven))()
        assert len(names) == 4
        assert (np.array(weights) == 1).all()
        tf.function(lambda: descend(weights))()
    assert (np.array(weights) == -0.5).all()


@on_two_ranks
def test_a_rank_that_has_joined_needs_no_plan():
    weights = layers()
    with as_between_hosts() as (names, _):
        if hvd.rank():
            assert (np.array(tf.function(lambda: gradients(weights))()) == 1).all()
        hvd.join()
    assert len(names) == 3


@on_two_ranks
def test_an_elastic_job_has_them_on_one_host_too():
    weights = layers()
    with finished_buckets() as (names, _):
        with mock.patch.object(_buckets, "membership"):
            step = tf.function(lambda: gradients(weights)).get_concrete_function()
        step()
    assert len(names) == 3
