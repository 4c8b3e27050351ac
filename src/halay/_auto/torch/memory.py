"""Notices what a model's forward changes besides its result, and undoes it."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halay._auto.generators import PythonGenerators
from halay._auto.reachable import DEPTH, Containers
from halay._auto.torch._compat import is_ordinary
from halay._auto.torch.policy import policy


class Generators:
    """The state of torch's default generators."""

    def __init__(self) -> None:
        self._states = [torch.get_rng_state()]
        if torch.cuda.is_initialized():
            self._states.append(torch.cuda.get_rng_state())

    @property
    def digest(self) -> int:
        return zlib.crc32(b"".join(state.numpy().tobytes() for state in self._states))

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        if len(self._states) > 1:
            torch.cuda.set_rng_state(self._states[1])


class Buffers:
    def __init__(self, buffers: Sequence[Tensor]) -> None:
        self._saved = [(buffer, buffer.detach().clone()) for buffer in buffers]

    def changed(self) -> list[int]:
        return [index for index, (buffer, old) in enumerate(self._saved) if not torch.equal(buffer, old)]

    def restore(self) -> None:
        for buffer, old in self._saved:
            if not torch.equal(buffer, old):
                buffer.data.copy_(old)  # An earlier call's graph may hold it, and must not see a change.


def buffers_of(module: nn.Module) -> list[Tensor]:
    return [buffer for buffer in module.buffers() if is_ordinary(buffer) and not policy.is_sharded(buffer)]


class PythonState:
    """The attributes, containers and globals that the modules' code can reach, and Python's and NumPy's generators."""

    def __init__(self, modules: Sequence[nn.Module], arguments: Any) -> None:
        self._containers = Containers()
        self._data = [(tensor, tensor.data) for module in modules for tensor in _own_tensors(module)]
        self._containers.note(arguments, "an argument", DEPTH + 3)
        for module in modules:
            # torch's own layers keep only what they derive from their weights.
            label = "" if type(module).__module__.startswith("torch.nn.") else f"{type(module).__name__}'s attributes"
            self._containers.note(vars(module), label, 1 if policy.is_spread else DEPTH)
            self._containers.note_variables(module)
        self._generators = PythonGenerators(self._containers.generators)

    def restore(self) -> str:
        """Returns what had changed, to complete "it is not split, because ..."."""
        change = next((f"it changes {label}" for label in self._containers.restore() if label), "")
        for tensor, data in self._data:
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data
                change = "it replaces its own weights"
        if self._generators.restore():
            change = "it draws from Python's or NumPy's generator, and so may act differently in each call"
        return change


def _own_tensors(module: nn.Module) -> list[Tensor]:
    tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    return [tensor for tensor in tensors if is_ordinary(tensor) and not policy.is_sharded(tensor)]
