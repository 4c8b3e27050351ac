"""Keras 3 on any of its back ends, and tf_keras."""

import functools
import importlib
import sys
from typing import Any

from halay._auto.keras import writers
from halay._auto.ledger import ledger
from halay._auto.patching import wrap
from halay._auto.shard.refusal import refuse_model
from halay._config import Mode


def install(mode: Mode) -> None:
    """It is called for each of the two packages, and importing one may import the other."""
    for name in ("keras", "tf_keras"):
        if hasattr(package := sys.modules.get(name), "Model"):
            _install(package, mode)


@functools.cache
def _install(keras: Any, mode: Mode) -> None:
    writers.install(keras)
    if mode is Mode.SHARD:
        wrap((keras.layers.Layer, "add_weight"), functools.partial(refuse_model, "Keras"))
    else:
        backend = keras.backend.backend()
        if backend in ("tensorflow", "jax", "torch"):
            importlib.import_module(f"{__name__}.on_{backend}").install(keras, mode)
        else:
            ledger.remark(f"Keras models are not split on the {backend} back end.")
