"""Replaces functions of TensorFlow and Keras. It imports neither, since Keras may run without TensorFlow."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from halay._auto import effects

# Something that holds a function, and the function's name there. The framework looks it up for each call.
Slot = tuple[Any, str]


def wrap(slot: Slot, replacement: Callable[..., Any]) -> None:
    """`replacement` gets the original before the arguments."""
    original = getattr(*slot)

    @functools.wraps(original, updated=() if isinstance(original, type) else functools.WRAPPER_UPDATES)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    vars(wrapper)["autograph_info__"] = None  # AutoGraph takes it for converted code, and calls it as it is.
    setattr(*slot, wrapper)


def with_path(position: int, keyword: str, function: Any, args: Any, kwargs: Any) -> tuple[Callable[[Any], Any], Any]:
    """A call as a function of the path among its arguments, and that path."""
    if len(args) > position:
        return lambda path: function(*args[:position], path, *args[position + 1 :], **kwargs), args[position]
    return lambda path: function(*args, **{**kwargs, keyword: path}), kwargs.get(keyword)


def write(place: str, position: int, keyword: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A replacement for a function that writes at a path."""
    return effects.write_once(place, *with_path(position, keyword, original, args, kwargs))


def refuse_shard(framework: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        f"--shard spreads only PyTorch models, but this script has a {framework} model. Start it with --auto, which "
        "splits each batch and keeps a whole copy of the model on every rank."
    )
