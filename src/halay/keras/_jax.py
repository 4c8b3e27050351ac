"""JAX beneath Keras 3."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

import halay.jax
from halay._api.gradient_options import Reduction
from halay._keras import _compat
from halay._keras.backend import Backend, DenseReducer
from halay.jax._gradients import reduce_gradients
from halay.jax._job import drain, forget_stale_traces
from halay.jax._order import synchronize


class _Jax(Backend):
    def reducer(self, reduction: Reduction, scales_local: bool) -> DenseReducer:
        return DenseReducer(lambda grads, _, how: reduce_gradients(grads, how), reduction, scales_local)

    def gather(self, obj: Any) -> list[Any]:
        return halay.jax.allgather_object(obj)  # This one waits for the steps in flight.

    def broadcast_variables(self, variables: Sequence[Any], root_rank: int) -> None:
        values = halay.jax.broadcast([variable.value for variable in variables], root_rank)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    def run_elastic(self, func: Callable[..., Any]) -> Callable[..., Any]:
        return halay.jax.elastic.run(func)

    def settle(self, models: Sequence[Any]) -> None:
        synchronize()
        for model in _trainers(models):
            model.jax_state_sync()

    def abandon(self, models: Sequence[Any]) -> None:
        drain()
        for model in _trainers(models):
            _compat.drop_jax_state(model)
            # A failed step spoils these. Metrics are in no commit, and restoring an optimizer may read its rate.
            optimizer = getattr(model, "optimizer", None)
            for variable in (*model.metrics_variables, *(optimizer.variables if optimizer else ())):
                if not _is_readable(variable):
                    variable.assign(keras.ops.zeros(variable.shape, variable.dtype))

    def interrupt(self, models: Sequence[Any]) -> None:
        """On JAX alone, fit() replaces the weights with their moving averages even when an exception ends it."""
        for model in _trainers(models):
            if getattr(getattr(model, "optimizer", None), "finalize_variable_values", None) and _compat.is_fitting(
                model
            ):
                attributes = vars(model.optimizer)
                attributes["finalize_variable_values"] = lambda _, own=attributes: own.pop("finalize_variable_values")

    def forget_traces(self, models: Sequence[Any]) -> None:
        forget_stale_traces()


def _trainers(models: Sequence[Any]) -> list[Any]:
    return [model for model in models if isinstance(model, keras.Model)]


def _is_readable(variable: Any) -> bool:
    try:
        variable.value.block_until_ready()
    except (AttributeError, TypeError, RuntimeError):  # It was purged, donated or spoilt.
        return False
    return True


backend = _Jax(keras, halay.jax)
