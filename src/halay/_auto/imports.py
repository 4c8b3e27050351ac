"""Calls back when the script has imported a module. Importing it any sooner would ignore the script's settings."""

import collections
import importlib.abc
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], None]

# A callback imports these, so it must wait if one of them is what imports its framework.
_BINDINGS = ("halay.torch", "halay.tensorflow", "halay.keras", "halay.jax")
_callbacks: dict[str, list[Callback]] = collections.defaultdict(list)
_due: collections.deque[tuple[Callback, ModuleType]] = collections.deque()
_unfinished: list[str] = []


def when_imported(name: str, callback: Callback) -> None:
    """Call `callback(module)` once it has been executed, or now if it has been."""
    if name in sys.modules and name not in _unfinished:
        callback(sys.modules[name])
        return
    _callbacks[name].append(callback)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _callbacks and name not in _BINDINGS:
            return None
        for finder in sys.meta_path:
            if finder is not cls and hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader)
                return spec
        return None


class _Loader(importlib.abc.Loader):
    def __init__(self, loader: importlib.abc.Loader) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        spec = module.__spec__
        assert spec is not None
        module.__loader__ = spec.loader = self._loader
        _unfinished.append(spec.name)
        try:
            self._loader.exec_module(module)
        finally:
            _unfinished.remove(spec.name)
        _due.extend((callback, sys.modules.get(spec.name, module)) for callback in _callbacks.pop(spec.name, ()))
        while _due and not any(name in _BINDINGS for name in _unfinished):
            callback, imported = _due.popleft()
            callback(imported)
