"""Every use of the private API of Keras 3 and tf_keras. tests/keras/test_compat.py pins each."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any

# Where tf_keras's `optimizers.legacy` compute gradients. Scripts written for Horovod call it on the others too.
LEGACY_COMPUTE_GRADIENTS = "_compute_gradients"


def built_for(optimizer: Any) -> list[Any]:
    """The variables that a Keras 3 optimizer updates."""
    return list(optimizer._trainable_variables)


def passes_made(optimizer: Any) -> Any:
    """Keras 3's `iterations` counts only the passes that update."""
    return optimizer._iterations.value


def accumulators(optimizer: Any, variables: Sequence[Any]) -> list[Any]:
    optimizer._check_variables_are_known(variables)
    return [optimizer._accumulated_gradients[optimizer._get_variable_index(variable)] for variable in variables]


def all_accumulators(optimizer: Any) -> list[Any]:
    return list(getattr(optimizer, "_accumulated_gradients", ()))


def is_built(optimizer: Any) -> bool:
    if hasattr(optimizer, "get_slot_names"):
        return bool(optimizer.weights)
    return bool(getattr(optimizer, "built", False) or getattr(optimizer, "_built", False))


def positions_built_for(optimizer: Any, variables: Sequence[Any]) -> list[int | None]:
    """For each variable for which the optimizer has state, its position in `variables`, if it is there."""
    if hasattr(optimizer, "get_slot_names"):
        keys = list(getattr(optimizer, "_slots", ())) if hasattr(optimizer, "_create_all_weights") else []
        known = [variable._shared_name if variable._in_graph_mode else variable._unique_id for variable in variables]
    else:
        keys = list(getattr(optimizer, "_trainable_variables_indices", None) or getattr(optimizer, "_index_dict", ()))
        known = list(map(optimizer._var_key, variables))
    positions = {key: position for position, key in enumerate(known)}
    return [positions.get(key) for key in keys]


def build(optimizer: Any, variables: Sequence[Any]) -> None:
    """Any Keras's optimizer. With no variables, one of `optimizers.legacy` makes just its step counter."""
    if hasattr(optimizer, "_create_all_weights"):
        optimizer._create_all_weights(list(variables))
    elif variables:
        optimizer.build(list(variables))


def tf_keras_loss_scale(optimizer: Any) -> list[Any]:
    """The variables of a dynamic LossScaleOptimizer itself, which its `variables()` leaves out."""
    if not (hasattr(optimizer, "inner_optimizer") and optimizer.dynamic):
        return []
    return [optimizer._loss_scale.current_loss_scale, optimizer._loss_scale.counter]


def tf_keras_initialize_later(variables: Sequence[Any]) -> None:
    """Have tf_keras's session initialise these before its next run, unless they have values."""
    from tf_keras.src import backend

    for variable in variables:
        backend.track_variable(variable)


def drop_jax_state(model: Any) -> None:
    """Forget the values that fit() holds outside the variables, so that nothing writes them back."""
    model._jax_state, model._jax_state_synced = None, True


def drop_validation_data(model: Any) -> None:
    """After an exception, tf_keras's next fit() would validate on the data of the last."""
    if getattr(model, "_eval_data_handler", None) is not None:
        del model._eval_data_handler


def execution_lengths(models: Sequence[Any]) -> list[Any]:
    """tf_keras's variables for `steps_per_execution`. An exception in an epoch's last execution leaves one lowered."""
    found = (getattr(model, "_steps_per_execution", None) for model in models)
    return [variable for variable in found if hasattr(variable, "assign")]


def weights_in_fixed_order(model: Any) -> list[Any]:
    """A tf_keras layer lists the frozen ones last, so its order changes with `trainable`."""
    weights = list(model.weights if hasattr(model, "weights") else model.variables)
    if not hasattr(model, "_non_trainable_weights"):
        return weights
    own = (
        weight for layer in layers_of(model) for weight in (*layer._trainable_weights, *layer._non_trainable_weights)
    )
    positions = {id(weight): position for position, weight in enumerate(own)}
    return sorted(weights, key=lambda weight: positions.get(id(weight), sys.maxsize))


def is_fitting(model: Any) -> bool:
    return bool(_fit_locals(model))


def skip_batches(model: Any, count: int, is_jax: bool) -> bool:
    """From `on_epoch_begin`: have fit() draw and drop the epoch's first batches, unseen by callbacks.

    False if no fit() is running that can. No callback is given the data, so it is found among fit()'s locals.
    """
    found = _fit_locals(model)
    if "data_handler" in found and "iterator" in found:
        found["data_handler"]._initial_step = count
        for _ in range(count):
            next(found["iterator"], None)
        return True
    epochs = found.get("epoch_iterator")
    if epochs is None or not hasattr(epochs, "_enumerate_iterator"):
        return False

    def the_rest() -> Iterator[Any]:
        del epochs._enumerate_iterator  # Later epochs are whole.
        for first, last, batches in epochs._enumerate_iterator():
            if last >= count:
                yield first, last, batches
                continue
            for _ in range(1 if is_jax else last + 1 - first):  # JAX stacks the batches of one execution.
                next(batches, None)

    epochs._enumerate_iterator = the_rest
    return True


def _fit_locals(model: Any) -> dict[str, Any]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_fit = frame.f_code.co_name == "fit" and frame.f_globals["__name__"].startswith(("keras.", "tf_keras."))
        if is_fit and frame.f_locals.get("self") is model:
            return dict(frame.f_locals)
    return {}


def layers_of(model: Any) -> list[Any]:
    """The model and its layers, at every depth."""
    return list(model._flatten_layers())


def slots_of(optimizer: Any, variable: Any) -> list[Any]:
    """The optimizer's state for one variable of the model."""
    if hasattr(optimizer, "get_slot_names"):
        return list(optimizer._slots.get(variable._unique_id, {}).values())
    indices = getattr(optimizer, "_trainable_variables_indices", None) or getattr(optimizer, "_index_dict", {})
    index = indices.get(optimizer._var_key(variable))
    if index is None:
        return []
    return [
        slots[index]
        for name, slots in vars(optimizer).items()
        if isinstance(slots, list) and len(slots) == len(indices) and name not in ("_variables", "_trainable_variables")
    ]


def velocities(optimizer: Any) -> list[Any]:
    """The momentum buffers of an SGD or RMSprop optimizer."""
    if hasattr(optimizer, "get_slot_names"):
        return [slots["momentum"] for slots in optimizer._slots.values() if "momentum" in slots]
    buffers = getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", ())
    return [buffer for buffer in buffers if buffer is not None]


def h5_optimizer_state(path: Any) -> list[Any]:
    import h5py
    from keras.src.legacy.saving.legacy_h5_format import load_optimizer_weights_from_hdf5_group

    with h5py.File(path, "r") as file:
        return [dataset[()] for dataset in load_optimizer_weights_from_hdf5_group(file)]


def tf_keras_loss_scalers() -> tuple[type, type]:
    """The classes behind tf_keras's LossScaleOptimizer: for `optimizers.legacy`, and for the others."""
    from tf_keras.src.mixed_precision import loss_scale_optimizer

    return loss_scale_optimizer.LossScaleOptimizer, loss_scale_optimizer.LossScaleOptimizerV3


class MomentsHook:
    """Sends the statistics of a BatchNormalization layer through `_compute_moments`."""

    def _compute_moments(self, inputs: Any, axes: list[int], keepdims: bool, mask: Any) -> tuple[Any, Any]:
        raise NotImplementedError

    def _moments(self: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        def keras_3(mask: Any) -> Any:
            return self._compute_moments(inputs, list(self._reduction_axes), False, mask)

        def tf_keras(reduction_axes: Any, keep_dims: bool, mask: Any = None) -> Any:
            return self._compute_moments(inputs, list(reduction_axes), keep_dims, mask)

        return (keras_3 if hasattr(self, "_reduction_axes") else tf_keras)(*arguments, **keywords)
