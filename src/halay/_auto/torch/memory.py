"""Notices what a model's forward changes besides its result, and undoes it."""

import collections
import functools
import random
import sysconfig
import types
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from halay._auto.torch._compat import is_ordinary
from halay._auto.torch.policy import policy

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_DEPTH = 3
# What holds more is data, whose entries are not searched for further containers.
_SEARCHED = 256


class Generators:
    """The state of torch's default generators."""

    def __init__(self) -> None:
        self._states = [torch.get_rng_state()]
        if torch.cuda.is_initialized():
            self._states.append(torch.cuda.get_rng_state())
        self.digest = zlib.crc32(b"".join(state.numpy().tobytes() for state in self._states))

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
        self._saved: dict[int, tuple[Any, Any, str]] = {}
        self._generators: list[tuple[Any, Any]] = []
        self._note_generator(random.random.__self__)  # type: ignore[attr-defined]
        self._note_generator(np.random.rand.__self__)  # type: ignore[attr-defined]
        self._data = [(tensor, tensor.data) for module in modules for tensor in _own_tensors(module)]
        self._note(arguments, "an argument", _DEPTH + 3)
        for module in modules:
            # torch's own layers keep only what they derive from their weights.
            label = "" if type(module).__module__.startswith("torch.nn.") else f"{type(module).__name__}'s attributes"
            self._note(vars(module), label, 1 if policy.is_spread else _DEPTH)
            for holder, name in outer_variables(module):
                self._note(holder, f"the variable {name}", 0)
                self._note(read_variable(holder, name), f"the variable {name}", _DEPTH)

    def restore(self) -> str:
        """Returns what had changed, to complete "it is not split, because ..."."""
        change = ""
        for container, old, label in self._saved.values():
            if not _is_same(_contents(container), old):
                _refill(container, old)
                change = change or (label and f"it changes {label}")
        for tensor, data in self._data:
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data
                change = "it replaces its own weights"
        for generator, state in self._generators:
            if repr(_get_state(generator)) != repr(state):
                _set_state(generator, state)
                change = "it draws from Python's or NumPy's generator, and so may act differently in each call"
        return change

    def _note(self, value: Any, label: str, depth: int) -> None:
        if isinstance(value, random.Random | np.random.RandomState | np.random.Generator):
            self._note_generator(value)
        elif isinstance(value, list | dict | set | collections.deque | types.CellType | tuple):
            if id(value) in self._saved:
                return
            contents = _contents(value)
            self._saved[id(value)] = value, contents, label
            for part in contents[:_SEARCHED] if depth else ():
                self._note(part, label, depth - 1)
        elif depth and _is_plain_object(value):
            self._note(vars(value), label, depth - 1)

    def _note_generator(self, generator: Any) -> None:
        if not isinstance(generator, random.SystemRandom):
            self._generators.append((generator, _get_state(generator)))


def read_variable(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, dict) else next(iter(_contents(holder)), None)


def outer_variables(module: nn.Module) -> list[tuple[Any, str]]:
    """The globals and cells that its methods name, and the functions they call. Libraries are left out."""
    functions = [value for value in vars(module).values() if isinstance(value, types.FunctionType)]
    return _outer_variables(module.__class__.__mro__, *functions)


@functools.lru_cache(maxsize=1024)
def _outer_variables(classes: tuple[type, ...], *attached: Any) -> list[tuple[Any, str]]:
    functions = [value for base in classes for name, value in vars(base).items() if name != "__init__"]
    functions += attached
    found: dict[tuple[int, str], tuple[Any, str]] = {}
    for function in functions:
        function = getattr(function, "__func__", function) if isinstance(function, staticmethod) else function
        if not isinstance(function, types.FunctionType):
            continue
        functions += [vars(function)["__wrapped__"]] if "__wrapped__" in vars(function) else []
        if function.__code__.co_filename.startswith(_LIBRARIES) or "-packages/" in function.__code__.co_filename:
            continue
        cells = zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)
        for holder, name in (*cells, *((function.__globals__, name) for name in _names(function.__code__))):
            if (id(holder), name) not in found and (not isinstance(holder, dict) or name in holder):
                found[id(holder), name] = holder, name
                functions.append(read_variable(holder, name))
    return list(found.values())


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _own_tensors(module: nn.Module) -> list[Tensor]:
    tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    return [tensor for tensor in tensors if is_ordinary(tensor) and not policy.is_sharded(tensor)]


def _is_plain_object(value: Any) -> bool:
    """Loggers, writers and the like have threads of their own, whose changes must stand."""
    if isinstance(value, Tensor | nn.Module | type | types.ModuleType | types.FunctionType):
        return False
    is_shared = type(value).__module__.partition(".")[0] in ("logging", "threading", "queue", "tqdm", "torch", "halay")
    return not is_shared and type(getattr(value, "__dict__", None)) is dict


def _contents(container: Any) -> list[Any]:
    if isinstance(container, types.CellType):
        try:
            return [container.cell_contents]
        except ValueError:
            return []
    if isinstance(container, dict):
        return [*container.values(), *container]
    return list(container)


def _is_same(new: list[Any], old: list[Any]) -> bool:
    def is_same(a: Any, b: Any) -> bool:
        return a is b or (type(a) is type(b) and isinstance(a, int | float | str | torch.Size) and bool(a == b))

    return len(new) == len(old) and all(map(is_same, new, old))


def _refill(container: Any, contents: list[Any]) -> None:
    if isinstance(container, types.CellType):
        container.cell_contents = contents[0] if contents else None
    elif isinstance(container, dict):
        old = dict(zip(contents[len(contents) // 2 :], contents, strict=False))
        for key in container.keys() - old.keys():
            del container[key]
        for key, value in old.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    state = generator.get_state(legacy=False)
    return state | {"state": {key: np.asarray(value).tolist() for key, value in state["state"].items()}}


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)
