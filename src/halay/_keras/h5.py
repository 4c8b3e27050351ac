"""Keras 3 saves an optimizer's state in an .h5 file, but on loading builds the optimizer for too few variables."""

from typing import Any

from halay._keras import _compat


def restore_optimizer(model: Any, filepath: Any) -> None:
    loaded = getattr(model, "optimizer", None)
    is_h5 = str(filepath).endswith((".h5", ".hdf5"))
    is_keras_3 = hasattr(loaded, "stateless_apply")
    if loaded is None or not (is_h5 and is_keras_3 and loaded.built):
        return
    if len(_compat.built_for(loaded)) == len(model.trainable_variables):
        return
    optimizer = type(loaded).from_config(loaded.get_config())
    unbuilt = len(optimizer.variables)  # As many as one that was saved before its first step has.
    optimizer.build(model.trainable_variables)
    values = _compat.h5_optimizer_state(filepath)
    if len(values) == len(optimizer.variables):
        for variable, value in zip(optimizer.variables, values, strict=True):
            variable.assign(value)
    elif len(values) != unbuilt:
        raise ValueError(
            f"The file has {len(values)} optimizer variables, but the model needs {len(optimizer.variables)}. "
            "Load it with keras.models.load_model(..., compile=False), and compile it with a DistributedOptimizer."
        )
    model.optimizer = optimizer
