"""Elastic training in PyTorch."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from halay._elastic import loop
from halay._elastic.object_state import ObjectState
from halay._elastic.state import State
from halay.torch._pairing import agree_on_numbers
from halay.torch.elastic.sampler import ElasticSampler
from halay.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]

_Result = TypeVar("_Result")


def run(func: Callable[..., _Result]) -> Callable[..., _Result]:
    @functools.wraps(func)
    def train(*args: Any, **kwargs: Any) -> _Result:
        agree_on_numbers()
        return func(*args, **kwargs)

    return loop.run(train)


run.__doc__ = loop.run.__doc__
