"""Runs a test on two ranks for each kind of Keras. A process can load only one, so only the ranks import it."""

import importlib
import os

import pytest

KERAS_3 = ("tensorflow", "torch", "jax")
ALL = (*KERAS_3, "tf_keras")
ON_TENSORFLOW = ("tensorflow", "tf_keras")


def environment(name):
    is_legacy = name == "tf_keras"
    return {"KERAS_BACKEND": "tensorflow" if is_legacy else name, "TF_USE_LEGACY_KERAS": str(int(is_legacy))}


def on(*names):
    return pytest.mark.ranks(2, seconds=300, environments={name: environment(name) for name in names})


def flavour():
    return "tf_keras" if os.environ["TF_USE_LEGACY_KERAS"] == "1" else os.environ["KERAS_BACKEND"]


class _OnFirstUse:
    def __init__(self, module_name):
        self._module_name = module_name

    def __getattr__(self, name):
        if name.startswith("_"):  # pytest looks through a module's globals.
            raise AttributeError(name)
        return getattr(importlib.import_module(self._module_name()), name)


hvd = _OnFirstUse(lambda: "horovod.keras")
keras = _OnFirstUse(lambda: "tf_keras" if flavour() == "tf_keras" else "keras")
tf = _OnFirstUse(lambda: "tensorflow")
