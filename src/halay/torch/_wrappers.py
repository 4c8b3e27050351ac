"""Optimizers that hold others, as Lookahead does. They often skip `Optimizer.__init__`, and so lack its attributes."""

import contextlib
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.optim import Optimizer


def with_inner(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, and then those in its attributes, at any depth."""
    found = [optimizer]
    for outer in found:
        for name, value in vars(outer).items():
            if name not in ("state", "param_groups"):
                for item in _items(value):
                    if isinstance(item, Optimizer) and item not in found:
                        found.append(item)
    return found


def _items(value: Any) -> Iterable[Any]:
    if type(value) is dict:
        return value.values()
    return value if type(value) in (list, tuple) else [value]


def state_of(optimizer: Optimizer) -> dict[Any, Any]:
    return getattr(optimizer, "state", {})


def saves_by_itself(optimizer: Optimizer) -> bool:
    """Whether `state_dict()` may hold more than `state` and `param_groups`."""
    owners = (kind for kind in type(optimizer).__mro__ if "state_dict" in vars(kind))
    return any(kind.__module__.partition(".")[0] not in ("torch", "halay") for kind in owners)


@contextlib.contextmanager
def keeping_groups(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """`load_state_dict` makes new groups and a new `state`, which a wrapper and its inner optimizer may share."""
    before = [(optimizer, optimizer.param_groups) for optimizer in optimizers]
    states = [state_of(optimizer) for optimizer in optimizers]
    yield
    innermost = {id(state): optimizer for state, optimizer in zip(states, optimizers, strict=True)}
    for state, optimizer in zip(states, optimizers, strict=True):
        if (inner := innermost[id(state)]) is not optimizer:
            optimizer.state = inner.state
    for optimizer, groups in reversed(before):
        if not all(map(operator.is_, optimizer.param_groups, groups)):
            for group, loaded in zip(groups, list(map(dict, optimizer.param_groups)), strict=True):
                group.clear()
                group.update(loaded)
            optimizer.param_groups = groups
