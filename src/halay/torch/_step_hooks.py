"""Moves an optimizer's step hooks outwards, around a step that has more to do than the optimizer's own update."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer


def without_hooks(step: Any) -> Any:
    """A class's step(), as it was before torch wrapped it."""
    while getattr(step, "hooked", False) and hasattr(step, "__wrapped__"):
        step = step.__wrapped__
    return step


def with_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    return Optimizer.profile_hook_step(step)
