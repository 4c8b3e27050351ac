"""Replaces a framework's functions for good. It imports no framework.

For a function that acts on the world, `effects.originals.replace` does more: it steps aside once rank 0 is alone, keeps
its frames out of an OSError, and lets a builtin go on behaving as one.
"""

import functools
from collections.abc import Callable
from typing import Any

# Something that holds a function, and the function's name there. The framework looks it up for each call.
Slot = tuple[Any, str]


def wrap(slot: Slot, replacement: Callable[..., Any]) -> None:
    """`replacement` gets the original before the arguments."""
    original = getattr(*slot)

    @functools.wraps(original, updated=() if isinstance(original, type) else functools.WRAPPER_UPDATES)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    vars(wrapper)["autograph_info__"] = None  # TensorFlow's AutoGraph takes it for converted code, and leaves it be.
    setattr(*slot, wrapper)
