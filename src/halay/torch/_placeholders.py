"""The zero gradients that broadcast_optimizer_state leaves on a fresh optimizer's parameters.

Horovod does so, and scripts that clear gradients by hand rely on it. They are not real gradients: an unused
parameter must not decay because of one. So those that autograd has not reached, and that are still zero, are
dropped before a step.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halay.torch._compat import runs_eagerly
from halay.torch._sparse import empty_sparse

_placeholders: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def add_placeholder(parameter: Tensor, is_sparse: bool) -> None:
    key = id(parameter)
    parameter.grad = _placeholders[key] = empty_sparse(parameter, 1) if is_sparse else torch.zeros_like(parameter)

    @runs_eagerly
    def make_real(incoming: Tensor) -> None:
        hook.remove()
        _placeholders.pop(key, None)

    hook = parameter.register_hook(make_real)


def drop_placeholders(parameters: Iterable[Tensor]) -> None:
    if not _placeholders:
        return
    for parameter in parameters:
        grad = _placeholders.pop(id(parameter), None)
        if grad is not None and parameter.grad is grad and not grad.any():
            parameter.grad = None


@runs_eagerly
def drop_before_step(optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """A step hook for an optimizer that has no reducer. A closure has yet to run, and may want the zeros."""
    if not any(map(callable, (*arguments[1:], *keywords.values()))):
        drop_placeholders(parameter for group in optimizer.param_groups for parameter in group["params"])
