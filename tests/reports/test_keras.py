"""Reports about Keras models in a job."""

import numpy as np
import pytest

from tests.keras.flavours import ALL, ON_TENSORFLOW, hvd, keras, on, tf
from tests.keras.training import array, assert_same, data, fit_alone, fit_ranks, layers, network, sgd


def broadcast():
    return [hvd.callbacks.BroadcastGlobalVariablesCallback(1)]


@pytest.mark.slow
@on(*ALL)
def test_nadam_with_a_schedule_that_cannot_be_serialised():
    """https://github.com/horovod/horovod/issues/2386 and https://github.com/horovod/horovod/issues/260

    Horovod built the optimizer anew from its config, which a script's own schedule lacks. And with Adam or Nadam the
    ranks' weights drifted apart.
    """

    class Falling(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.05 / (1 + (keras.ops if hasattr(keras, "ops") else keras.backend).cast(step, "float32"))

    optimizer = hvd.DistributedOptimizer(keras.optimizers.Nadam(Falling()))
    model = fit_ranks(optimizer, model=network(hvd.rank()), callbacks=broadcast())
    assert_same(model, fit_alone(keras.optimizers.Nadam(Falling()), model=network(1)))


@pytest.mark.slow
@on(*ALL)
def test_one_broadcast_callback_for_several_models():
    """https://github.com/horovod/horovod/pull/183

    The hook that broadcasts a session's variables worked only with the first graph that it was given. Keras's callback
    is reused in the same way, by a script that trains a model for each fold.
    """
    callbacks = broadcast()
    for _ in range(2):
        model = fit_ranks(hvd.DistributedOptimizer(sgd()), model=network(hvd.rank()), callbacks=callbacks)
    assert_same(model, fit_alone(sgd(), model=network(1)))


def with_lookup(seed, adapted_to):
    lookup = keras.layers.IntegerLookup(output_mode="multi_hot")
    lookup.adapt(np.array(adapted_to))
    return keras.Sequential([keras.Input((3,), dtype="int64"), lookup, *layers(seed)])


def tokens():
    inputs, targets = data()
    return (2 * np.abs(inputs)).astype("int64"), targets


@on(*ON_TENSORFLOW)
def test_a_lookup_layer():
    """https://github.com/horovod/horovod/issues/2356

    A lookup layer lists its table among its weights. That is no variable, and the broadcast failed on it.
    """
    model = with_lookup(hvd.rank(), [1, 1, 2])
    fit_ranks(hvd.DistributedOptimizer(sgd()), tokens(), model, callbacks=broadcast())
    expected = fit_alone(sgd(), tokens(), with_lookup(1, [1, 1, 2]))
    assert_same(model, expected)
    hvd.elastic.KerasState(model).sync()
    assert_same(model, expected)


@pytest.mark.slow
@on(*ON_TENSORFLOW)
def test_lookup_layers_that_were_adapted_to_different_data():
    """The same row of an embedding then stands for another word on each rank."""
    model = with_lookup(0, [1, 1, 2 + hvd.rank()])
    with pytest.warns(UserWarning, match="integer_lookup.* has another vocabulary"):
        fit_ranks(hvd.DistributedOptimizer(sgd()), tokens(), model, callbacks=broadcast())


@pytest.mark.slow
@on(*ON_TENSORFLOW)
def test_a_vocabulary_that_keras_cannot_list():
    """get_vocabulary() fails on a token that is not UTF-8, although the layer works."""
    lookup = keras.layers.StringLookup()
    lookup.adapt(tf.constant([b"tea", b"caf\xe9"]))
    model = keras.Sequential([keras.Input((3,), dtype="string"), lookup, *layers(hvd.rank())])
    model.compile(optimizer=hvd.DistributedOptimizer(sgd()), loss="mse")
    batch = tf.constant([[b"tea", b"caf\xe9", b"milk"]]), tf.ones((1, 2))
    model.fit(tf.data.Dataset.from_tensors(batch), verbose=0, callbacks=broadcast())
    kernels = array(hvd.allgather(array(model.trainable_weights[0])[None]))  # tf_keras's get_weights() would fail too.
    np.testing.assert_array_equal(*kernels)


def with_torch_batch_norm(mean):
    import torch

    norm = torch.nn.BatchNorm1d(3, momentum=0)
    norm.running_mean += mean
    return keras.Sequential([keras.Input((3,)), keras.layers.TorchModuleWrapper(norm), *layers()]), norm


@on("torch")
def test_the_buffers_of_a_torch_module():
    """https://github.com/keras-team/keras/issues/18403

    The running statistics of a wrapped torch module are not among a model's weights, so they were not saved with them.
    """
    model, norm = with_torch_batch_norm(hvd.rank())
    fit_ranks(hvd.DistributedOptimizer(sgd()), model=model, callbacks=broadcast())
    assert norm.running_mean.tolist() == [1] * 3

    model, norm = with_torch_batch_norm(2 + hvd.rank())
    state = hvd.elastic.KerasState(model)
    state.sync()
    assert norm.running_mean.tolist() == [2] * 3
    norm.running_mean += 5
    state.restore()
    assert norm.running_mean.tolist() == [2] * 3


@on("torch")
def test_a_sparse_buffer_stays_as_it_is():
    """As a graph network's adjacency matrix is."""
    import torch

    model, norm = with_torch_batch_norm(hvd.rank())
    norm.register_buffer("adjacency", torch.eye(3).to_sparse())
    fit_ranks(hvd.DistributedOptimizer(sgd()), model=model, callbacks=broadcast())
    hvd.elastic.KerasState(model).sync()
    assert norm.running_mean.tolist() == [1] * 3
    assert norm.adjacency.to_dense().equal(torch.eye(3))


def with_normalization(mean):
    normalization = keras.layers.Normalization()
    normalization.adapt(np.array([[mean - 1] * 3, [mean + 1] * 3], "float32"))
    return keras.Sequential([keras.Input((3,)), normalization, *layers()])


@pytest.mark.slow
@on(*ALL)
def test_a_normalization_layer_uses_the_statistics_that_it_is_sent():
    """https://github.com/keras-team/keras/pull/20168

    The layer computes with a copy of its weights. A way of loading that only assigned them had no effect on it.
    """
    model = with_normalization(hvd.rank())
    fit_ranks(hvd.DistributedOptimizer(sgd()), model=model, callbacks=broadcast())
    assert_same(model, fit_alone(sgd(), model=with_normalization(1)))

    model, batch = with_normalization(hvd.rank()), np.ones((1, 3), "float32")
    model.predict_on_batch(batch)
    hvd.elastic.KerasState(model).sync()
    np.testing.assert_allclose(model.predict_on_batch(batch), array(with_normalization(0)(batch)), atol=1e-6)


@pytest.mark.slow
@on(*ON_TENSORFLOW)
def test_a_normalization_layer_costs_no_further_compilation():
    """Keras's EfficientNets have one, and their step takes long to compile."""

    def count_traces(*first):
        traces = []

        class Counting(keras.Sequential):
            def train_step(self, batch):
                traces.append(None)
                return super().train_step(batch)

        model = Counting([keras.Input((3,)), *first, *layers()])
        fit_ranks(hvd.DistributedOptimizer(sgd()), model=model, callbacks=broadcast())
        return len(traces)

    assert count_traces(with_normalization(0).layers[0]) == count_traces()
