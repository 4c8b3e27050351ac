"""Makes the ranks act on the world as one program: files, requests and commands happen once, and all see the result.

Rank 0 changes a file only once every rank has arrived, and they go on only when it has. So a plain read needs no
meeting. `single` is that rule, and the other modules apply it at the lowest calls that they can reach.
"""

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from halay._auto.effects import (
    calls,
    commands,
    folders,
    keyboard,
    libraries,
    locks,
    looking,
    names,
    opening,
    originals,
    single,
    storage,
    temporary,
    web,
    workers,
)
from halay._auto.imports import when_imported
from halay._auto.lockstep import lockstep


def install() -> None:
    lockstep.overhear = single.overhear
    storage.survey()
    keyboard.install()
    _patch()


def _patch() -> None:
    for part in (opening, looking, folders, commands, locks, web, libraries, workers):
        part.install()
    originals.replace_copies()
    temporary.install()
    if not lockstep.is_leader:
        when_imported("multiprocessing.spawn", _brief_workers)


def _brief_workers(spawn: ModuleType) -> None:
    """A forked worker inherits the patches. A spawned one unpickles this before it loads the script."""
    originals.replace(spawn, "get_preparation_data", lambda prepare, name: prepare(name) | {"halay": _Briefing()})


class _Briefing:
    def __reduce__(self) -> tuple[Any, ...]:
        return _begin_worker, (lockstep.rank, lockstep.size, dict(names.aliases), set(names.private))


def _begin_worker(rank: int, size: int, aliases: dict[str, str], private: set[str]) -> None:
    lockstep.begin_as_worker(rank, size)
    names.aliases.update(aliases)
    names.private.update(private)
    _patch()


def once(place: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Rank 0 calls `function`, and the others wait and get its result, which must pickle, or its exception.

    `function` runs apart, so it must make no collective call. A rank that is here without rank 0, or cannot meet, skips
    it and gets None. Every rank must come through the same lines of code.
    """
    return single.share(place, lambda: function(*args, **kwargs))


def write_once(place: str, function: Callable[..., Any], path: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`once` for `function(path, ...)`, which writes at or below `path`.

    A host with a file system of its own writes a copy too, and a name that differs between the ranks becomes rank 0's.
    """
    if not names.is_path(path):
        return function(path, *args, **kwargs)
    if "://" in os.fsdecode(path):
        return once(place, function, path, *args, **kwargs)
    return single.share(place, lambda target: function(target, *args, **kwargs), [path])


def write_at(place: str, key: str, index: int, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`write_once`, in place of a function whose path has this keyword and position."""
    return write_once(place, *calls.with_path(key, index, original, args, kwargs))


def real_name(path: Any) -> Any:
    """Where this rank finds what the script wrote to `path`. It is for readers that bypass Python's `open`."""
    return looking.settle(path)
