"""Splits the calls of tf.Modules by rows, eagerly and in graphs. `halay._auto.keras` adds those of Keras's layers."""

import functools

from halay._auto.patching import wrap
from halay._auto.shard.refusal import refuse_model
from halay._auto.tensorflow import _compat, functions, intercept, loading, seeds, tapes, writers
from halay._config import Mode


@functools.cache  # Importing Keras imports TensorFlow, and either may ask first.
def install(mode: Mode) -> None:
    seeds.install()
    writers.install()
    if mode is Mode.SHARD:
        # An import proves nothing: a PyTorch script may use TensorFlow for its data or its logs.
        refuse = functools.partial(refuse_model, "TensorFlow")
        functions.wrap_modules(refuse)
        wrap(_compat.TAPE_STARTS, refuse)
        return
    intercept.install()
    tapes.install()
    functions.install()
    if mode is Mode.SPLIT_DATA:
        loading.install()
