"""Turns each whole gradient of a spread parameter into this rank's piece of the ranks' mean, as soon as it exists.

A hook on the parameter would be too late. If it is used twice, as by a weight penalty or a second model call, autograd
holds the first gradient until the second has come, and would so hold those of the whole model.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from halay._auto.shard import _compat, store
from halay._auto.shard.tensor import Spread, fills_store, flatten, is_aligned, whole, wrap
from halay._auto.torch import graph
from halay._auto.torch._compat import leaf_of


def install() -> None:
    _compat.around_backward(_run)


def _run(engine: Callable[..., Any], roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    uses = _uses(roots) if store.living else ()
    hooks = [node.register_hook(functools.partial(_average_all, leaves)) for node, leaves in uses]
    try:
        return engine(roots, *args, **kwargs)
    finally:
        for hook in hooks:
            hook.remove()


def _uses(roots: Sequence[Any]) -> Iterator[tuple[Any, dict[int, Spread]]]:
    """The nodes that give a gradient to spread leaves, with those leaves by their position."""
    for node in graph.nodes(roots):
        sources = enumerate(leaf_of(source) for source, _ in node.next_functions)
        if leaves := {position: leaf for position, leaf in sources if isinstance(leaf, Spread)}:
            yield node, leaves


def _average_all(leaves: dict[int, Spread], gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    return tuple(
        _Average.apply(gradient, leaves[position].detach()) if gradient is not None and position in leaves else gradient
        for position, gradient in enumerate(gradients)
    )


class _Average(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gradient: Tensor, leaf: Spread) -> Tensor:
        return _average(gradient, leaf)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _average(gradient, gradient) if isinstance(gradient, Spread) else gradient, None


def _average(gradient: Tensor, leaf: Spread) -> Tensor:
    if isinstance(gradient, Spread):  # It is one tensor for all ranks already.
        if fills_store(gradient) and is_aligned(gradient, leaf):
            return gradient.detach()
        gradient = whole(gradient)
    if gradient.layout is not torch.strided:
        raise RuntimeError("--shard cannot spread a sparse gradient. Remove sparse=True, or use nn.Embedding for it.")
    layout = torch.empty_like(leaf, device="meta")
    return wrap(leaf._halay_store.average(flatten(gradient, layout)), layout)
