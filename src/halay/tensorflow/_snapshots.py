"""The variables of an elastic state, as arrays. In a session it adds no op, as the graph may be finalized."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from halay._elastic.parts import Part, shape_misfit
from halay.tensorflow._wrapper import PASSES, SUMS


class Variables(Part):
    """With the variables go the gradients that a session's DistributedOptimizer has accumulated."""

    def __init__(self, variables: Callable[[], dict[str, Any]], session: Callable[[], Any]) -> None:
        """`session` gives None when TensorFlow executes eagerly."""
        self._variables = variables
        self._session = session

    def capture(self) -> Any:
        variables = self._variables()
        return {
            "variables": dict(zip(variables, self.read(list(variables.values())), strict=True)),
            "accumulated": {key: self.read_accumulated(key) for key in (PASSES, SUMS)},
        }

    def apply(self, snapshot: Any) -> None:
        variables = self._variables()
        self.write([variables[name] for name in snapshot["variables"]], list(snapshot["variables"].values()))
        for key, saved in snapshot["accumulated"].items():
            held = self.collection(key)
            zeros = [np.zeros(variable.shape, variable.dtype.as_numpy_dtype) for variable in held[len(saved) :]]
            self.write(held, [*saved, *zeros][: len(held)])

    def misfit(self, snapshot: Any) -> str | None:
        there = {name: array.shape for name, array in snapshot["variables"].items()}
        here = {
            name: there[name] if name in there and tf.TensorShape(v.shape).is_compatible_with(there[name]) else v.shape
            for name, v in self._variables().items()
        }
        return shape_misfit(here, there)

    def shared(self) -> Mapping[Hashable, object]:
        return dict[Hashable, object](self._variables().items())

    def collection(self, key: str) -> list[Any]:
        session = self._session()
        return [] if session is None else list(session.graph.get_collection(key))

    def read_accumulated(self, key: str) -> list[Any]:
        try:
            return self.read(self.collection(key))
        except tf.errors.FailedPreconditionError:  # The script has yet to initialise its local variables.
            return []

    def read(self, variables: Sequence[Any]) -> list[Any]:
        session = self._session()
        if session is None or not variables:
            return [_as_array(variable.numpy()) for variable in variables]
        return list(map(_as_array, session.run(list(variables))))

    def write(self, variables: Sequence[Any], arrays: Sequence[Any]) -> None:
        session = self._session()
        # Initializers take a fed value in place of their own. Those that share one cannot run together.
        runs: list[tuple[list[Any], dict[Any, Any]]] = []
        for variable, array in zip(variables, map(np.array, arrays), strict=True):
            if session is None:
                variable.assign(array)
                continue
            initial = variable.initializer.inputs[1].ref()
            if not runs or initial in runs[-1][1]:
                runs.append(([], {}))
            runs[-1][0].append(variable.initializer)
            runs[-1][1][initial] = array
        for initializers, feeds in runs:
            session.run(initializers, {initial.deref(): array for initial, array in feeds.items()})


def _as_array(value: Any) -> Any:
    """NumPy's own strings would lose their trailing zero bytes."""
    return np.array(value, object if isinstance(value, bytes) else None)
