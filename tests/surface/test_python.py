"""The modules, names, parameters and members are those of docs/api.md, no more and no fewer."""

import copy
import importlib
import inspect
import pickle
import subprocess
import sys

import cloudpickle
import pytest

import halay.numpy as hvd
from tests.keras.flavours import ALL, ON_TENSORFLOW, on
from tests.pool import ROOT
from tests.surface import pages
from tests.surface.describe import describe

API = pages.python_api()
HOROVOD = pages.horovod_modules()
MODULES = sorted({*API, *HOROVOD})
LEFT_OUT = [
    name
    for feature, _, outcome, _ in pages.rows(pages.section("migration.md", "What is left out"), "Feature")
    for name in pages.spans(feature)
    if outcome == "`ImportError`"
]


def results_of(module):
    """Objects that functions return, whose members are public too."""
    if module.__name__ == "halay.torch":
        torch = sys.modules["torch"]
        return {"DistributedOptimizer": module.DistributedOptimizer(torch.optim.SGD([torch.zeros(1)], 0.1))}
    if module.__name__ == "halay.tensorflow":
        tf = sys.modules["tensorflow"]
        return {
            "DistributedOptimizer": module.DistributedOptimizer(tf.compat.v1.train.AdamOptimizer()),
            "DistributedGradientTape": module.DistributedGradientTape(tf.GradientTape()),
        }
    if module.__name__ in ("halay.keras", "halay.tensorflow.keras"):
        return {"DistributedOptimizer": module.DistributedOptimizer("sgd")}
    return {}


def check(name):
    module = importlib.import_module(name)
    own = pages.names_in(API.get(name, ()))
    source, borrowed = HOROVOD.get(name, (None, set()))
    assert set(getattr(module, "__all__", ())) == own | borrowed
    visible = {each for each in vars(module) if not each.startswith("_") and f"{name}.{each}" not in MODULES + LEFT_OUT}
    assert visible <= own | borrowed
    assert describe(module, own, results_of(module)) == API.get(name, set())
    for each in own:
        if callable(value := getattr(module, each)):
            copies = copy.deepcopy(value), pickle.loads(pickle.dumps(value)), pickle.loads(cloudpickle.dumps(value))
            assert copies == (value,) * 3, each
    for each in borrowed:
        value = getattr(module, each)
        assert inspect.ismodule(value) or value is getattr(importlib.import_module(source), each)


def test_the_modules():
    paths = (path.relative_to(ROOT / "src").with_suffix("").parts for path in (ROOT / "src").rglob("*.py"))
    found = {".".join(parts).removesuffix(".__init__") for parts in paths}
    assert {name for name in found if "._" not in name} == {*MODULES, *LEFT_OUT}


@pytest.mark.parametrize("name", [name for name in MODULES if "keras" not in name])
def test_a_module(name):
    hvd.init()
    try:
        check(name)
    finally:
        hvd.shutdown()


@on(*ALL)
def test_the_modules_of_keras():
    for name in MODULES:
        if name.split(".")[1:2] == ["keras"]:
            check(name)


@on(*ON_TENSORFLOW)
def test_the_modules_of_tensorflows_keras():
    for name in MODULES:
        if "tensorflow.keras" in name:
            check(name)


@pytest.mark.parametrize("name", LEFT_OUT)
def test_a_module_that_is_left_out_says_so(name):
    with pytest.raises(ImportError, match="Halay"):
        importlib.import_module(name)


@pytest.mark.parametrize("package", ["halay", "horovod"])
def test_init_without_a_binding_names_one(package):
    with pytest.raises(AttributeError, match=f"import {package}.torch as hvd"):
        importlib.import_module(package).init()


def test_ops_and_errors_are_what_horovods_scripts_expect():
    ops = [hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product]
    assert ops == [0, 1, 2, 3, 4, 5] and set(map(type, ops)) == {int}
    assert issubclass(hvd.MismatchError, hvd.HorovodInternalError)
    assert issubclass(hvd.HorovodInternalError, RuntimeError)


def test_the_old_helpers_answer_as_a_binding_does():
    from horovod.common import util

    for name in ("mpi_built", "gloo_built", "nccl_built", "ddl_built", "ccl_built"):
        assert getattr(util, name)(verbose=True) is getattr(hvd, name)()
    assert util.gpu_available("torch") is hvd.nccl_built()


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
def test_inner_modules_need_no_import_and_no_keras_is_chosen(framework):
    code = f"""if True:
        import sys, horovod.{framework} as hvd
        assert hvd.mpi_ops.Sum is hvd.Sum and hvd.compression.NoneCompressor is hvd.Compression.none
        assert hvd.functions.broadcast_object is hvd.broadcast_object
        assert "halay.tensorflow.keras" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)
