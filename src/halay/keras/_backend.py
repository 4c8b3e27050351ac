"""Chooses the back end that Keras has chosen, and imports no other framework."""

import importlib
import os

from halay._importing import require
from halay._keras.backend import Backend

_MODULES = {"tensorflow": "halay.tensorflow.keras._backend", "torch": "halay.keras._torch", "jax": "halay.keras._jax"}


def _name() -> str:
    wants_tf_keras = os.environ.get("TF_USE_LEGACY_KERAS") in ("true", "True", "1")
    if wants_tf_keras and os.environ.get("KERAS_BACKEND", "tensorflow") == "tensorflow":
        return "tensorflow"
    try:
        keras = require("keras", "halay.keras")
    except ModuleNotFoundError as error:
        if error.name not in _MODULES:
            raise
        advice = f"Keras needs its back end. Run `pip install {error.name}`, or name another in KERAS_BACKEND."
        raise ModuleNotFoundError(advice, name=error.name) from None
    name: str = keras.backend.backend()
    if name not in _MODULES:
        raise ImportError(f"Keras's {name} back end cannot train. Set KERAS_BACKEND to tensorflow, torch or jax.")
    return name


backend: Backend = importlib.import_module(_MODULES[_name()]).backend
