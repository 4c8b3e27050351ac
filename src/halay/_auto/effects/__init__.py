"""Makes the ranks act on the world as one program: files, requests and commands happen once, and all see the result.

Rank 0 changes a file only once every rank has arrived, and they go on only when it has. So a plain read needs no
meeting. `single` is that rule, and the other modules apply it at the lowest calls that they can reach.
"""

import os
from collections.abc import Callable
from typing import Any

from halay._auto.effects import names, single, storage


def install() -> None:
    storage.survey()


def once(place: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Rank 0 calls `function`, and the others wait and get its result, which must pickle, or its exception.

    `function` runs apart, so it must make no collective call. A rank that is here without rank 0, or cannot meet, skips
    it and gets None.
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


def real_name(path: Any) -> Any:
    """Where this rank finds what the script wrote to `path`. It is for readers that bypass Python's `open`."""
    return names.for_reading(path)
