"""Training steps that the user writes."""

from unittest import mock

import numpy as np
import pytest

from tests.keras.flavours import ON_TENSORFLOW, hvd, keras, on, tf
from tests.keras.training import array, assert_same, data, fit_alone, fit_ranks, layers, loss_scaled, network, sgd


def batches():
    return zip(*(part[:, hvd.rank()] for part in data()), strict=True)


def tape_step(model, optimizer, x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x) - y) ** 2)
    optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights, strict=True))


def summing(**options):
    return hvd.DistributedOptimizer(sgd(0.05), op=hvd.Sum, **options)


@on(*ON_TENSORFLOW)
@pytest.mark.parametrize("passes", [1, 2])
def test_a_tape(passes):
    expected = fit_alone(sgd(), passes=passes)
    for step in (tape_step, tf.function(tape_step)):
        model = network(hvd.rank())
        optimizer = summing(backward_passes_per_step=passes, average_aggregated_gradients=True)
        hvd.broadcast_variables(model.weights, 0)
        for x, y in batches():
            step(model, optimizer, x, y)
        assert_same(model, expected)


@on(*ON_TENSORFLOW)
def test_a_custom_train_step_through_the_tensorflow_binding():
    import horovod.tensorflow

    class Custom(keras.Sequential):
        def train_step(self, batch):
            tape_step(self, self.optimizer, *batch)
            return {}

    optimizer, callback = horovod.tensorflow.DistributedOptimizer(sgd()), hvd.callbacks.BroadcastGlobalVariablesCallback
    assert_same(fit_ranks(optimizer, model=Custom(layers(hvd.rank())), callbacks=[callback(0)]), fit_alone(sgd()))


@on("tf_keras")
def test_computed_gradients_are_reduced_and_are_not_reduced_again():
    optimizer, variable = summing(), tf.Variable(0.0)
    ((grad, _),) = optimizer.compute_gradients(lambda: variable * (hvd.rank() + 1), [variable])
    assert grad == 3
    optimizer.apply_gradients([(grad * 2, variable)])
    assert variable.numpy() == pytest.approx(-0.3)
    optimizer.apply_gradients([(tf.constant(1.0), variable)])
    assert variable.numpy() == pytest.approx(-0.4)

    ((grad, _),) = tf.function(lambda: optimizer.compute_gradients(lambda: variable * 1, [variable]))()
    with pytest.raises(ValueError, match="cannot tell"):
        optimizer.apply_gradients([(grad, variable)])


@on(*ON_TENSORFLOW)
def test_an_overflow_in_one_ranks_local_gradient_stops_all():
    optimizer, model = hvd.DistributedOptimizer(loss_scaled(sgd())), network()
    optimizer.register_local_var(model.weights[1])
    grads = [tf.ones(weight.shape) for weight in model.weights]
    grads[1] *= [1.0, np.inf][hvd.rank()]
    optimizer.apply_gradients(list(zip(grads, model.weights, strict=True)))
    assert_same(model, network())


@on("tensorflow")
def test_xla_beside_a_gpu_is_refused():
    with (
        mock.patch("tensorflow.config.get_visible_devices", return_value=["a GPU"]),
        pytest.raises(NotImplementedError, match="jit_compile=False"),
    ):
        fit_ranks(hvd.DistributedOptimizer(sgd()), jit_compile=True)


@on("torch")
def test_a_torch_loop():
    import torch

    model, optimizer = network(hvd.rank()), summing()
    hvd.broadcast_variables(model.weights, 0)
    for x, y in batches():
        model.zero_grad()
        keras.ops.mean(keras.ops.square(keras.ops.subtract(model(x), y))).backward()
        with torch.no_grad():
            optimizer.apply([weight.value.grad for weight in model.weights], model.weights)
    assert_same(model, fit_alone(sgd()))


@on("torch")
@pytest.mark.parametrize("passes", [1, 2])
def test_a_gradient_that_only_one_rank_has(passes):
    variables = [keras.Variable([0.0]) for _ in range(4)]
    optimizer = hvd.DistributedOptimizer(sgd(1.0), backward_passes_per_step=passes)
    for turn in range(passes):
        grads = [keras.ops.ones(1), None, None, None]
        if turn == 0:
            grads[1 + hvd.rank()] = keras.ops.ones(1) * (2 + 2 * hvd.rank())
        with pytest.warns(UserWarning, match="Gradients do not exist"):
            optimizer.apply(grads, variables)
    assert [array(variable).item() for variable in variables] == [-passes, -1, -2, 0]


@on("jax")
def test_a_stateless_loop():
    import jax

    model, optimizer = network(hvd.rank()), summing()
    hvd.broadcast_variables(model.weights, 0)
    optimizer.build(model.weights)

    @jax.jit
    def step(weights, slots, x, y):
        grads = jax.grad(lambda weights: ((model.stateless_call(weights, [], x)[0] - y) ** 2).mean())(weights)
        return optimizer.stateless_apply(slots, grads, weights)

    weights, slots = ([variable.value for variable in group] for group in (model.weights, optimizer.variables))
    for x, y in batches():
        weights, slots = step(weights, slots, x, y)
    model.set_weights(weights)
    assert_same(model, fit_alone(sgd()))


@on("tf_keras")
def test_two_computed_gradients_of_one_variable_are_each_reduced_once():
    optimizer, variable = summing(), tf.Variable(0.0)
    for pairs in [optimizer.compute_gradients(lambda n=n: variable * n, [variable]) for n in (1, 10)]:
        optimizer.apply_gradients(pairs)
    assert variable.numpy() == pytest.approx(-1.1)
