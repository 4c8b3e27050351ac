"""The zero gradients that broadcast_optimizer_state leaves on a fresh optimizer's parameters.

Horovod does so, and scripts that clear gradients by hand rely on it. They are not real gradients: an unused
parameter must not decay because of one. So those that nothing has written to are dropped before a step.
"""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from halay.torch._compat import write_count
from halay.torch._sparse import empty_sparse

_placeholders: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def add_placeholder(parameter: Tensor, is_sparse: bool) -> None:
    parameter.grad = empty_sparse(parameter, 1) if is_sparse else torch.zeros_like(parameter).data
    _placeholders[id(parameter)] = parameter.grad


def drop_placeholders(parameters: Iterable[Tensor]) -> None:
    if not _placeholders:
        return
    for parameter in parameters:
        grad = _placeholders.pop(id(parameter), None)
        # A write through `.data` is not counted, so the values are looked at too.
        if grad is not None and parameter.grad is grad and write_count(grad) == 0 and not grad.any():
            parameter.grad = None
