"""The Python containers that a model's code can reach, so that a check can notice and undo what it does to them."""

import collections
import functools
import random
import sysconfig
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from halay._auto.generators import Generator

DEPTH = 3
# What holds more is data, whose entries are not searched for further containers.
_SEARCHED = 256
_ARRAY_BYTES = 1 << 20
_NOT_SEARCHED = ("logging", "threading", "queue", "tqdm", "halay", "torch", "tensorflow", "keras", "tf_keras")
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class Containers:
    def __init__(self) -> None:
        self._saved: dict[int, tuple[Any, list[Any], str]] = {}
        self.generators: list[Generator] = []

    def note(self, value: Any, label: str, depth: int) -> None:
        if isinstance(value, Generator):
            self.generators += [] if isinstance(value, random.SystemRandom) else [value]
        elif isinstance(value, list | dict | set | collections.deque | types.CellType | tuple) or _is_tally(value):
            if id(value) in self._saved:
                return
            contents = _contents(value)
            self._saved[id(value)] = value, contents, label
            for part in contents[:_SEARCHED] if depth else ():
                self.note(part, label, depth - 1)
        elif depth and _is_plain_object(value):
            self.note(vars(value), label, depth - 1)

    def note_variables(self, model: object) -> None:
        self.note(type(model), f"the class {type(model).__name__}", DEPTH)
        for holder, name in outer_variables(model):
            self.note(holder, "a variable outside itself", 0)
            self.note(read_variable(holder, name), f"the variable {name}", DEPTH)

    def restore(self, if_gained: Callable[[Any], bool] | None = None) -> list[str]:
        """The labels of those that had changed. With `if_gained`, only those with a new entry of that kind count."""
        labels = []
        for container, old, label in self._saved.values():
            if _is_same(new := _contents(container), old):
                continue
            known = set(map(id, old))
            if if_gained is None or any(if_gained(entry) for entry in new if id(entry) not in known):
                _refill(container, old)
                labels.append(label)
        return labels


def read_variable(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, dict) else next(iter(_contents(holder)), None)


def outer_variables(model: object) -> list[tuple[Any, str]]:
    """The globals and cells that its methods name, and the functions they call. Libraries are left out."""
    functions = [value for value in vars(model).values() if _is_scripts(value)]
    return _outer_variables(model.__class__.__mro__, *functions)


@functools.lru_cache(maxsize=1024)
def _outer_variables(classes: tuple[type, ...], *attached: Any) -> list[tuple[Any, str]]:
    functions = [value for base in classes for name, value in vars(base).items() if name != "__init__"]
    functions += attached
    found: dict[tuple[int, str], tuple[Any, str]] = {}
    for function in functions:
        if callable(function) and not isinstance(function, type):  # A decorator may stand between.
            functions += filter(None, [getattr(function, "__dict__", {}).get("__wrapped__")])
        function = function.__func__ if isinstance(function, staticmethod) else function
        if not _is_scripts(function):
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


def _is_scripts(function: Any) -> bool:
    if not isinstance(function, types.FunctionType) or function.__globals__.get("__name__", "").startswith("halay."):
        return False
    path = function.__code__.co_filename
    return not path.startswith(_LIBRARIES) and "-packages/" not in path


def _is_tally(value: Any) -> bool:
    """A small array or a class of the script's, in which a model may count."""
    if isinstance(value, np.ndarray):
        return value.flags.writeable and value.nbytes <= _ARRAY_BYTES and not value.dtype.hasobject
    return isinstance(value, type) and any(map(_is_scripts, vars(value).values()))


def _is_plain_object(value: Any) -> bool:
    """Not a tensor or a layer, nor a logger or the like, whose own threads make changes that must stand."""
    if isinstance(value, type | types.ModuleType | types.FunctionType):
        return False
    is_shared = any(base.__module__.partition(".")[0] in _NOT_SEARCHED for base in type(value).__mro__)
    return not is_shared and type(getattr(value, "__dict__", None)) is dict


def _contents(container: Any) -> list[Any]:
    if isinstance(container, types.CellType):
        try:
            return [container.cell_contents]
        except ValueError:
            return []
    if isinstance(container, np.ndarray):
        return [container.tobytes()]
    if isinstance(container, type):
        container = {name: value for name, value in vars(container).items() if not name.startswith("__")}
    if isinstance(container, dict):
        return [*container.values(), *container]
    return list(container)


def _is_same(new: list[Any], old: list[Any]) -> bool:
    def is_same(a: Any, b: Any) -> bool:
        return a is b or (type(a) is type(b) and isinstance(a, int | float | str | bytes) and bool(a == b))

    return len(new) == len(old) and all(map(is_same, new, old))


def _refill(container: Any, contents: list[Any]) -> None:
    if isinstance(container, types.CellType):
        container.cell_contents = contents[0] if contents else None
    elif isinstance(container, np.ndarray):
        container[...] = np.frombuffer(contents[0], container.dtype).reshape(container.shape)
    elif isinstance(container, type):
        for name, value in zip(contents[len(contents) // 2 :], contents, strict=False):
            setattr(container, name, value)
    elif isinstance(container, dict):
        old = dict(zip(contents[len(contents) // 2 :], contents, strict=False))
        for key in container.keys() - old.keys():
            del container[key]
        for key, value in old.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)
