"""The models and optimizers of an elastic state, as arrays. They pair by position, as Keras's names may differ."""

import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from halay._elastic.parts import Part, key_misfit, shape_misfit
from halay._keras import _compat
from halay._keras.backend import Backend
from halay._keras.distribution import innermost, state_of
from halay._keras.preprocessing import renew_statistics
from halay._keras.variables import accumulators_of, metric_variables, optimizer_variables, own_variables


class Training(Part):
    """Local variables and random state are restored, but never taken from another process."""

    def __init__(
        self, backend: Backend, models: Callable[[], dict[str, Any]], optimizers: Callable[[], dict[str, Any]]
    ) -> None:
        """A script may compile a model again, so both are looked up each time. A lone variable counts as a model."""
        self._backend = backend
        self._models = models
        self._optimizers = optimizers
        self._process = uuid.uuid4().hex

    def capture(self) -> Any:
        read = self._backend.read_all
        self._backend.settle(list(self._models().values()))
        weights = self._weights()
        variables = list(weights.values())
        return {
            "process": self._process,
            "weights": dict(zip(weights, read(variables), strict=True)),
            "seeds": read(self._seeds()),
            "optimizers": {name: self._capture(optimizer, variables) for name, optimizer in self._optimizers().items()},
        }

    def misfit(self, snapshot: Any) -> str | None:
        weights, optimizers = self._weights(), self._optimizers()
        if problem := shape_misfit(_shapes(weights), _shapes(snapshot["weights"])):
            return problem
        if problem := key_misfit(optimizers, snapshot["optimizers"]):
            return problem
        for name, optimizer in optimizers.items():
            saved, variables = snapshot["optimizers"][name], list(weights.values())
            is_built = bool(_built_for(optimizer, variables))
            if (not is_built and None in saved["built_for"]) or any(None in sums["for"] for sums in saved["sums"]):
                return f'"{name}" updates variables that are not in the state'
            if saved["sums"] and not hasattr(state_of(innermost(optimizer)), "sums_for"):
                return f'"{name}" accumulates gradients only there'
            if problem := self._optimizer_misfit(name, optimizer, saved, variables):
                return problem
        return None

    def apply(self, snapshot: Any) -> None:
        self._backend.abandon(list(self._models().values()))
        weights, optimizers = self._weights(), self._optimizers()
        variables = list(weights.values())
        pairs = [(weights[name], array) for name, array in snapshot["weights"].items()]
        for name, saved in snapshot["optimizers"].items():
            if name not in optimizers or self._optimizer_misfit(name, optimizers[name], saved, variables):
                raise ValueError(
                    f'The state\'s "{name}" has been replaced by another kind since the last commit, so it cannot go '
                    "back. Commit right after compiling a model anew."
                )
            values = self._values_for(optimizers[name], saved, variables)
            pairs += zip(_variables(optimizers[name]), values, strict=True)
            pairs += self._sums_for(optimizers[name], saved, variables)
        if snapshot["process"] == self._process:
            pairs += zip(self._seeds(), snapshot["seeds"], strict=False)
        else:
            own = set(map(id, own_variables(list(optimizers.values()))))
            pairs = [pair for pair in pairs if id(pair[0]) not in own]
        self._backend.write_all([variable for variable, _ in pairs], [array for _, array in pairs])
        renew_statistics(self._models().values(), self._backend)

    def shared(self) -> Mapping[Hashable, object]:
        return dict[Hashable, object]({**self._models(), **self._optimizers()}.items())

    def accumulators(self) -> list[Any]:
        optimizers = list(self._optimizers().values())
        own = set(map(id, own_variables(optimizers)))
        return [variable for variable in accumulators_of(optimizers) if id(variable) not in own]

    def _weights(self) -> dict[str, Any]:
        found = {}
        for name, model in self._models().items():
            if hasattr(model, "assign"):
                found[name] = model
                continue
            metrics = set(map(id, metric_variables(model)))
            weights = _compat.weights_in_fixed_order(model)
            found.update(
                _numbered(f"{name} weight", [v for v in weights if hasattr(v, "assign") and id(v) not in metrics])
            )
            found.update(_numbered(f"{name} buffer", self._backend.buffers(model)))
        return found

    def _seeds(self) -> list[Any]:
        """What a Keras 3 layer has besides its weights."""
        layers = [model for model in self._models().values() if hasattr(model, "metrics_variables")]
        others = {id(variable) for layer in layers for variable in (*layer.weights, *layer.metrics_variables)}
        return [variable for layer in layers for variable in layer.variables if id(variable) not in others]

    def _capture(self, optimizer: Any, variables: list[Any]) -> dict[str, Any]:
        read, positions = self._backend.read_all, {id(variable): index for index, variable in enumerate(variables)}
        return {
            "kind": _kind(optimizer),
            "built_for": _built_for(optimizer, variables),
            "values": read(_variables(optimizer)),
            "sums": [
                {"for": [positions.get(id(v)) for v in sums.variables], "values": read([sums.passes, *sums.totals])}
                for sums in _sums(optimizer)
            ],
        }

    def _optimizer_misfit(self, name: str, optimizer: Any, saved: Any, variables: list[Any]) -> str | None:
        if _kind(optimizer) != saved["kind"]:
            return f'"{name}" is {_kind(optimizer)} here, and {saved["kind"]} there'
        built_for = _built_for(optimizer, variables)
        if built_for and saved["built_for"] and built_for != saved["built_for"]:
            return f'"{name}" updates other weights here than there'
        values = self._values_for(optimizer, saved, variables)
        here, there = (_numbered(f"{name} variable", found) for found in (_variables(optimizer), values))
        return shape_misfit(_shapes(here), _shapes(there))

    def _values_for(self, optimizer: Any, saved: Any, variables: list[Any]) -> list[Any]:
        """The values for all the optimizer's variables. Either it or the saved one may not have been built."""
        built_for = _built_for(optimizer, variables)
        if saved["built_for"] and not built_for:
            _compat.build(_builder(optimizer), [variables[position] for position in saved["built_for"]])
        if saved["built_for"] or not built_for:
            return list(saved["values"])
        # Only a new optimizer knows what its variables begin with, which need not be zero.
        twin = type(optimizer).from_config(optimizer.get_config())
        if None in built_for or len(_variables(twin)) != len(saved["values"]):
            raise ValueError(
                f"This {type(optimizer).__name__} cannot go back to before it was built. Build it before the state."
            )
        self._backend.write_all(_variables(twin), saved["values"])
        _compat.build(_builder(twin), [variables[position] for position in built_for if position is not None])
        return self._backend.read_all(_variables(twin))

    def _sums_for(self, optimizer: Any, saved: Any, variables: list[Any]) -> list[tuple[Any, Any]]:
        """Sums that began after the snapshot go back to zero."""
        known = {}
        for index, held in enumerate(saved["sums"]):
            if None in held["for"]:  # Then the snapshot is this process's.
                sums = _sums(optimizer)[index]
            else:
                sums = state_of(innermost(optimizer)).sums_for([variables[position] for position in held["for"]])
            known[id(sums)] = held["values"]
        pairs: list[tuple[Any, Any]] = []
        for sums in _sums(optimizer):
            held = [sums.passes, *sums.totals]
            values = known.get(id(sums)) or list(map(np.zeros_like, self._backend.read_all(held)))
            pairs += zip(held, values, strict=True)
        return pairs


def _kind(optimizer: Any) -> str:
    return type(innermost(optimizer)).__name__


def _builder(optimizer: Any) -> Any:
    """Keras 3's LossScaleOptimizer is built together with its inner one. That of tf_keras only forwards."""
    return innermost(optimizer) if callable(optimizer.variables) else optimizer


def _built_for(optimizer: Any, variables: Sequence[Any]) -> list[int | None]:
    return _compat.positions_built_for(_builder(optimizer), variables)


def _variables(optimizer: Any) -> list[Any]:
    _compat.build(_builder(optimizer), [])
    return optimizer_variables(optimizer)


def _sums(optimizer: Any) -> list[Any]:
    state = state_of(innermost(optimizer))
    return list(state.sums.values()) if state else []


def _numbered(prefix: str, items: Sequence[Any]) -> dict[str, Any]:
    return {f"{prefix} {index}": item for index, item in enumerate(items)}


def _shapes(arrays: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(array.shape) for name, array in arrays.items()}
