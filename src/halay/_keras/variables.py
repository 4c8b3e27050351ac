"""Finds the variables in which the ranks must agree."""

import contextlib
from collections.abc import Sequence
from typing import Any

from halay._keras import _compat
from halay._keras.backend import Backend
from halay._keras.distribution import innermost, state_of
from halay._keras.optimizer import parts_of


def optimizers_of(model: Any, backend: Backend) -> list[Any]:
    """A model with its own compile() may have several."""
    found = [getattr(model, "optimizer", None), *(value for _, value in sorted(vars(model).items()))]
    return list({id(value): value for value in found if isinstance(value, backend.optimizer_types)}.values())


def is_built(model: Any, backend: Backend) -> bool:
    return all(layer.built for layer in _compat.layers_of(model)) and all(
        _compat.is_built(innermost(optimizer)) for optimizer in optimizers_of(model, backend)
    )


def shared_variables(model: Any, backend: Backend, local_variables: Sequence[Any]) -> list[Any]:
    """The weights and the optimizers' state.

    Each rank keeps its metrics, its random state, the gradients that it has accumulated, and its local variables
    with the optimizers' state for them.
    """
    optimizers = optimizers_of(model, backend)
    parts = [part for outer in optimizers for part in (innermost(outer), *parts_of(innermost(outer)))]
    local = [*local_variables, *(v for state in map(state_of, parts) if state for v in state.local_variables)]
    kept = [*local, *(variable for metric in model.metrics for variable in metric.variables)]
    for part in parts:
        kept += _compat.all_accumulators(part)
        kept += [slot for variable in local for slot in _compat.slots_of(part, variable)]
    variables = list(model.weights) if model.built else []
    for optimizer in optimizers:
        variables += _state(optimizer)
    skipped = set(map(id, kept))
    return list({id(variable): variable for variable in variables if id(variable) not in skipped}.values())


def _state(optimizer: Any) -> list[Any]:
    if not callable(optimizer.variables):
        return list(optimizer.variables)
    variables = list(optimizer.variables())
    # tf_keras leaves out the learning rate. A custom optimizer may have none.
    with contextlib.suppress(AttributeError, ValueError):
        if hasattr(optimizer.learning_rate, "assign"):
            variables.append(optimizer.learning_rate)
    return variables
