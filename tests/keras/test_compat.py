"""Pins Keras's private API. The tests of SyncBatchNormalization and of .h5 files pin the rest."""

from halay._keras import _compat
from tests.keras.flavours import ALL, KERAS_3, flavour, keras, on
from tests.keras.training import array, data, fit_alone, loss_scaled, network, sgd


@on(*ALL)
def test_an_optimizers_state():
    kinds = [keras.optimizers.SGD, keras.optimizers.RMSprop]
    if flavour() == "tf_keras":
        kinds += [keras.optimizers.legacy.SGD, keras.optimizers.legacy.RMSprop]
    for kind in kinds:
        optimizer = kind(0.1, momentum=0.5)
        assert not _compat.is_built(optimizer)
        model = fit_alone(optimizer, data(1))
        assert _compat.is_built(optimizer)
        for weight, velocity in zip(model.weights, _compat.velocities(optimizer), strict=True):
            slots = _compat.slots_of(optimizer, weight)
            assert velocity.shape == weight.shape and any(slot is velocity for slot in slots)
            assert [slot.shape for slot in slots] == [weight.shape] * (1 if kind.__name__ == "SGD" else 2)


@on(*KERAS_3)
def test_accumulators():
    optimizer = sgd(gradient_accumulation_steps=2)
    weights = fit_alone(optimizer, data(3)).weights
    assert array(_compat.passes_made(optimizer)) == 3
    assert list(map(id, _compat.built_for(optimizer))) == list(map(id, weights))
    (last,) = _compat.accumulators(optimizer, weights[-1:])
    assert last is _compat.all_accumulators(optimizer)[-1] and array(last).any()


@on(*ALL)
def test_layers_at_every_depth():
    inner = network()
    assert inner.layers[-1] in _compat.layers_of(keras.Sequential([inner]))


@on("tf_keras")
def test_the_classes_of_tf_keras():
    legacy = keras.optimizers.legacy.SGD()
    assert callable(getattr(legacy, _compat.LEGACY_COMPUTE_GRADIENTS))
    assert (type(loss_scaled(legacy)), type(loss_scaled(sgd()))) == _compat.tf_keras_loss_scalers()
