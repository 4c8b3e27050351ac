import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

from tests.keras.flavours import ON_TENSORFLOW, hvd, keras, on, tf
from tests.keras.training import assert_same, fit_alone, fit_ranks, layers, sgd


def synchronised(**options):
    import horovod.tensorflow

    return horovod.tensorflow.SyncBatchNormalization(**options)


def forward_and_back(layer, x, weights, mask):
    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, training=True, mask=None if mask is None else tf.constant(mask))
        loss = tf.reduce_sum(y * weights)
    return y, *tape.gradient(loss, [x, layer.gamma])


@on(*ON_TENSORFLOW)
@pytest.mark.parametrize(("cut", "axis", "is_masked"), [(2, -1, False), (5, 1, False), (0, -1, False), (2, -1, True)])
def test_unequal_batches_equal_the_joined_one(cut, axis, is_masked):
    random = np.random.default_rng(0)
    x, weights = random.normal(3, 2, size=(2, 7, 4, 3)).astype("float32")
    mask, rows = random.random((7, 4)) < 0.7 if is_masked else None, [slice(cut), slice(cut, None)][hvd.rank()]
    ours, plain = synchronised(axis=axis, momentum=0.5), keras.layers.BatchNormalization(axis=axis, momentum=0.5)
    y, x_grad, gamma_grad = forward_and_back(ours, x[rows], weights[rows], mask[rows] if is_masked else None)
    expected = forward_and_back(plain, x, weights, mask)
    np.testing.assert_allclose(y, expected[0][rows], atol=1e-4)
    np.testing.assert_allclose(x_grad, expected[1][rows], atol=1e-4)
    np.testing.assert_allclose(hvd.allreduce(gamma_grad, op=hvd.Sum), expected[2], atol=1e-4)
    assert_same(ours, plain)


@on(*ON_TENSORFLOW)
def test_fit_and_load(tmp_path):
    def model(normalisation):
        first, last = layers()
        return keras.Sequential([keras.Input((3,)), first, normalisation(), normalisation(), last])

    ours = fit_ranks(hvd.DistributedOptimizer(sgd()), model=model(synchronised))
    expected = fit_alone(sgd(), model=model(keras.layers.BatchNormalization))
    assert_same(ours, expected)
    ours.save(path := tmp_path / f"{hvd.rank()}.keras")
    assert_same(fit_ranks(None, model=hvd.load_model(path)), fit_alone(None, model=expected))
    with pytest.raises(ValueError, match="cannot be fused"):
        synchronised(fused=True)


@on(*ON_TENSORFLOW)
def test_a_model_is_copied_and_opens_without_halay(tmp_path):
    class SyncBatchNormalization(keras.layers.BatchNormalization):
        pass

    model = keras.Sequential([keras.Input((2,)), synchronised(momentum=0.5)])
    model(np.full((3, 2), 2.0), training=True)
    model.save(path := str(tmp_path / f"{hvd.rank()}.keras"))
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(keras.utils.get_custom_objects(), "Halay>SyncBatchNormalization")
        plain = keras.models.load_model(path, custom_objects={"Halay>SyncBatchNormalization": SyncBatchNormalization})
    copies = [plain, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert [type(each.layers[0]) for each in copies] == [SyncBatchNormalization, *[type(model.layers[0])] * 2]
    for each in copies:
        np.testing.assert_array_equal(each.layers[0].moving_mean, [1, 1])


@on(*ON_TENSORFLOW)
@pytest.mark.slow
def test_a_process_that_only_imports_the_binding_loads_the_layer(tmp_path):
    model = keras.Sequential([keras.Input((2,)), synchronised()])
    model.save(path := str(tmp_path / f"{hvd.rank()}.keras"))
    code = f"import halay.keras, tensorflow as tf; print(type(tf.keras.models.load_model({path!r}).layers[0]))"
    assert "halay.tensorflow.Sync" in subprocess.check_output([sys.executable, "-c", code], text=True)
