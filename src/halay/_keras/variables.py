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
    kept = [*own_variables(optimizers, local_variables), *metric_variables(model), *accumulators_of(optimizers)]
    variables = [*model.weights, *backend.buffers(model)] if model.built else []
    for optimizer in optimizers:
        variables += optimizer_variables(optimizer)
    skipped = set(map(id, kept))
    return list({id(variable): variable for variable in variables if id(variable) not in skipped}.values())


def metric_variables(model: Any) -> list[Any]:
    return [variable for metric in getattr(model, "metrics", ()) for variable in metric.variables]


def own_variables(optimizers: Sequence[Any], local_variables: Sequence[Any] = ()) -> list[Any]:
    """The local variables, and the optimizers' state for them."""
    parts = _parts(optimizers)
    states = list(filter(None, map(state_of, parts)))
    local = [*local_variables, *(variable for state in states for variable in state.local_variables)]
    slots = [slot for part in parts for variable in local for slot in _compat.slots_of(part, variable)]
    pairs = (pair for state in states for sums in state.sums.values() for pair in zip(*sums[1:], strict=True))
    return [*local, *slots, *(total for total, variable in pairs if any(variable is own for own in local))]


def accumulators_of(optimizers: Sequence[Any]) -> list[Any]:
    parts = _parts(optimizers)
    sums = [sums for state in filter(None, map(state_of, parts)) for sums in state.sums.values()]
    return [*(held for part in parts for held in _compat.all_accumulators(part)), *(t for s in sums for t in s.totals)]


def _parts(optimizers: Sequence[Any]) -> list[Any]:
    return [part for outer in optimizers for part in (innermost(outer), *parts_of(innermost(outer)))]


def optimizer_variables(optimizer: Any) -> list[Any]:
    if not callable(optimizer.variables):
        return list(optimizer.variables)
    variables = [*optimizer.variables(), *_compat.tf_keras_loss_scale(optimizer)]
    # tf_keras leaves out the learning rate too. A custom optimizer may have none.
    with contextlib.suppress(AttributeError, ValueError):
        if hasattr(optimizer.learning_rate, "assign"):
            variables.append(optimizer.learning_rate)
    return variables
