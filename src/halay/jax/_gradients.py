"""Reduces a step's gradients in one call. Optax's and Keras's optimizers come here."""

from typing import Any, TypeVar, cast

import jax

from halay._api.gradient_options import Reduction
from halay._graphs.resizing import may_be_needed
from halay.jax._collectives import allreduce

_Tree = TypeVar("_Tree")


def reduce_gradients(grads: _Tree, reduction: Reduction) -> _Tree:
    """Takes a list or any other pytree. None stays None, and must be so on every rank."""
    if not may_be_needed(reduction):
        return grads
    sent = jax.tree.map(lambda grad: None if _is_void(grad) else grad, grads)
    reduced = allreduce(sent, None, None, reduction.compression, reduction.op, *reduction.scales, reduction.process_set)
    return cast(_Tree, jax.tree.map(lambda grad, result: grad if result is None else result, grads, reduced))


def _is_void(grad: Any) -> bool:
    """Whether this is what `jax.grad(allow_int=True)` gives for an integer."""
    return bool(getattr(grad, "dtype", None) == jax.dtypes.float0)
