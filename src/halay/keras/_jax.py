"""JAX beneath Keras 3."""

from collections.abc import Sequence
from typing import Any

import keras

import halay.jax
from halay._api.gradient_options import Reduction
from halay._keras.backend import Backend, DenseReducer
from halay.jax._gradients import reduce_gradients


class _Jax(Backend):
    def reducer(self, reduction: Reduction, scales_local: bool) -> DenseReducer:
        return DenseReducer(lambda grads, _, how: reduce_gradients(grads, how), reduction, scales_local)

    def gather(self, obj: Any) -> list[Any]:
        return halay.jax.allgather_object(obj)  # This one waits for the steps in flight.

    def broadcast_variables(self, variables: Sequence[Any], root_rank: int) -> None:
        values = halay.jax.broadcast([variable.value for variable in variables], root_rank)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


backend = _Jax(keras, halay.jax)
