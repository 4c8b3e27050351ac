"""Makes a function single, given which of its parameters name files."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from halay._auto.effects import looking, names, single
from halay._auto.effects.originals import is_direct, replace
from halay._auto.lockstep import lockstep

# The position of each parameter, by its name.
Parameters = Mapping[str, int]


def make_single(
    owner: Any,
    name: str,
    written: Parameters,
    read: Parameters | None = None,
    *,
    otherwise: Callable[..., Any] = single.nothing,
    default: str | None = None,
) -> None:
    """A rank without rank 0 calls `otherwise(act, *paths)`. The `default` stands for a path that isn't given."""

    def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_direct():
            return original(*args, **kwargs)
        call = _Call(original, args, kwargs)
        paths = {key: call.path(key, index) or default for key, index in written.items()}
        if not all(map(names.is_path, paths.values())):
            return call()
        for key, index in (read or {}).items():
            if names.is_path(source := call.get(key, index)):
                call.put(key, index, names.for_reading(source))
        # Each rank has its own version of a private file, so only the other paths decide who writes.
        common = [key for key, path in paths.items() if not names.is_private(names.absolute(names.translate(path)))]
        for key, path in paths.items():
            call.put(key, written[key], names.translate(path))
        keys = common or list(paths)

        def act(*targets: Any) -> Any:
            for key, target in zip(keys, targets, strict=True):
                call.put(key, written[key], target)
            return call()

        def alone(*_: Any) -> Any:
            return otherwise(act, *map(names.translate, paths.values()))

        result = single.share(name, act, [paths[key] for key in keys], otherwise=alone)
        if common == ["dst"] and "src" in paths and not lockstep.is_leader:  # Rank 0's version has been moved.
            names.remove_private(names.absolute(names.translate(paths["src"])))
        return result

    replace(owner, name, wrapper)


def redirect_reader(owner: Any, name: str, key: str, index: int = 0) -> None:
    replace(owner, name, functools.partial(read_at, key, index))


def read_at(key: str, index: int, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """In place of a function that opens a file in C."""
    function, path = with_path(key, index, original, args, kwargs)
    return function(looking.settle(path))


def with_path(key: str, index: int, function: Any, args: Any, kwargs: Any) -> tuple[Callable[[Any], Any], Any]:
    """A call as a function of the path among its arguments, and that path."""
    call = _Call(function, args, kwargs)

    def at(path: Any) -> Any:
        if path is not call.get(key, index):
            call.put(key, index, path)
        return call()

    return at, call.get(key, index)


class _Call:
    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._function, self._args, self._kwargs = function, list(args), kwargs

    def __call__(self) -> Any:
        return self._function(*self._args, **self._kwargs)

    def get(self, key: str, index: int) -> Any:
        return self._args[index] if index < len(self._args) else self._kwargs.get(key)

    def put(self, key: str, index: int, value: Any) -> None:
        if index < len(self._args):
            self._args[index] = value
        else:
            self._kwargs[key] = value

    def path(self, key: str, index: int) -> Any:
        """Descriptors differ between ranks, so one for the folder is written out."""
        folder = self._kwargs.get(f"{key}_dir_fd", self._kwargs.get("dir_fd"))
        return names.beneath(folder, path) if names.is_path(path := self.get(key, index)) else path
