"""The decorator that calls the training function again."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from halay._elastic import loop
from halay.torch._pairing import agree_on_numbers

_Result = TypeVar("_Result")


def run(func: Callable[..., _Result]) -> Callable[..., _Result]:
    @functools.wraps(func)
    def train(*args: Any, **kwargs: Any) -> _Result:
        agree_on_numbers()
        return func(*args, **kwargs)

    return loop.run(train)


run.__doc__ = loop.run.__doc__
