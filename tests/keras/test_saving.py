import copy
import subprocess
import sys

import numpy as np
import pytest

from tests.keras.flavours import ALL, flavour, hvd, keras, on
from tests.keras.training import assert_same, fit_alone, fit_ranks, flat, loss_scaled, sgd, state

OPEN_WITHOUT_HALAY = """
import os, sys
sys.modules["halay"] = sys.modules["horovod"] = None
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # torch would still find Halay's entry point.
keras = __import__(sys.argv[1])
for path in sys.argv[2:]:
    optimizer = keras.models.load_model(path).optimizer
    print(type(optimizer).__name__, int(optimizer.iterations.numpy()))
"""


def save(model, tmp_path, ending):
    path = str(tmp_path / f"{hvd.rank()}.{ending}")
    model.save(path)
    return path


def fit_adam(wrap, fit):
    # Keras 3 cannot load a loss from .h5 by its short name.
    model = fit(wrap(keras.optimizers.Adam(0.05)))
    model.compile(optimizer=model.optimizer, loss=keras.losses.MeanSquaredError())
    return model


@on(*ALL)
@pytest.mark.parametrize("ending", ["keras", "h5"])
def test_training_goes_on_from_a_loaded_model(tmp_path, ending):
    path = save(fit_adam(hvd.DistributedOptimizer, fit_ranks), tmp_path, ending)
    model, plain = hvd.load_model(path), keras.models.load_model(path)
    assert type(model.optimizer).__name__ == "Adam" and not hasattr(plain.optimizer, "register_local_var")
    assert_same(fit_ranks(None, model=model), fit_alone(keras.optimizers.Adam(0.05), epochs=2))


@pytest.mark.slow
@on(*ALL)
def test_a_custom_optimizer_inside_a_loss_scaler(tmp_path):
    class Custom(keras.optimizers.SGD):
        pass

    saved = fit_ranks(hvd.DistributedOptimizer(loss_scaled(Custom(0.1, momentum=0.5))))
    model = hvd.load_model(save(saved, tmp_path, "keras"), [Custom], compression=hvd.Compression.fp16)
    assert isinstance(model.optimizer.inner_optimizer, Custom)
    np.testing.assert_equal(state(model.optimizer), state(saved.optimizer))
    expected = fit_alone(sgd(momentum=0.5), epochs=2)
    assert_same(fit_ranks(None, model=model), expected, 1e-3)
    assert np.abs(flat(model) - flat(expected)).max() > 1e-6


@pytest.mark.slow
@on(*ALL)
def test_a_registered_optimizer_keeps_its_name(tmp_path):
    @keras.utils.register_keras_serializable("tests")
    class Registered(keras.optimizers.SGD):
        pass

    path = save(fit_ranks(hvd.DistributedOptimizer(Registered(0.1))), tmp_path, "keras")
    assert type(keras.models.load_model(path).optimizer) is Registered


@on("tf_keras")
def test_a_legacy_optimizer(tmp_path):
    kind = keras.optimizers.legacy.Adam
    model = hvd.load_model(save(fit_ranks(hvd.DistributedOptimizer(kind(0.05))), tmp_path, "h5"), legacy_opts=True)
    assert isinstance(model.optimizer, kind)
    assert_same(fit_ranks(None, model=model), fit_alone(kind(0.05), epochs=2))


@pytest.mark.slow
@on("tf_keras")
def test_a_saved_model_folder_and_a_deep_copy(tmp_path):
    saved = fit_ranks(hvd.DistributedOptimizer(keras.optimizers.legacy.SGD(0.1)))
    model = hvd.load_model(save(saved, tmp_path, "folder"))
    assert_same(fit_ranks(None, model=model), fit_alone(sgd(), epochs=2))
    assert_same(fit_ranks(copy.deepcopy(saved.optimizer)), fit_alone(sgd()))


@pytest.mark.slow
@on(*ALL)
def test_plain_keras_opens_what_was_saved(tmp_path):
    model = fit_adam(hvd.DistributedOptimizer, fit_ranks)
    if hvd.rank() == 0:
        paths = [save(model, tmp_path, ending) for ending in ("keras", "h5")]
        package = "tf_keras" if flavour() == "tf_keras" else "keras"
        command = [sys.executable, "-c", OPEN_WITHOUT_HALAY, package, *paths]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert result.stdout.split()[:3] == ["Adam", "4", "Adam"]
