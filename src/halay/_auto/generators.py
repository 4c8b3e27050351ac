"""Winds back the random number generators of Python and NumPy."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np

Generator = random.Random | np.random.RandomState | np.random.Generator


class PythonGenerators:
    """The state of the two global ones, and of any others that are given."""

    def __init__(self, others: Iterable[Generator] = ()) -> None:
        generators = (random.random.__self__, np.random.rand.__self__, *others)  # type: ignore[attr-defined]
        self._saved = [(generator, _state_of(generator)) for generator in generators]

    def restore(self) -> bool:
        """Whether any had moved on."""
        moved = [(generator, state) for generator, state in self._saved if repr(_state_of(generator)) != repr(state)]
        for generator, state in moved:
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)
        return bool(moved)


def _state_of(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    state = generator.get_state(legacy=False)
    return state | {"state": {key: np.asarray(value).tolist() for key, value in state["state"].items()}}
