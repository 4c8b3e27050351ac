"""Taking a share of a tensor's rows, and gathering the shares, with their gradients.

They keep one rule: at any tensor that all ranks hold, the mean of the ranks' gradients is the true gradient. So a term
that bypasses a split call counts once, and leaves only need averaging.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import halay.torch as hvd
from halay._auto.lockstep import lockstep
from halay._auto.rows import Share
from halay._auto.torch import axes
from halay._auto.torch._compat import keeps_graph
from halay._auto.torch.axes import Axis


class _Debt:
    """A gathered tensor that may yet need the other ranks for its gradient."""


_debts: weakref.WeakSet[_Debt] = weakref.WeakSet()


def has_debts() -> bool:
    return bool(_debts)


def take(whole: Tensor, axis: Axis, share: Share) -> Tensor:
    if whole.requires_grad and torch.is_grad_enabled():
        part: Tensor = _Take.apply(whole, axis, share)
        return part
    return _own_rows(whole, axis, share)


def gather(part: Tensor, axis: Axis, share: Share, layout: Sequence[int] | None = None) -> Tensor:
    """The result is no view, so the script may change or detach it in place."""
    is_plain = axis.dim == 0 and part.shape[0] == share.own
    rows: Tensor = _Gather.apply(part if is_plain else axis.expose(part, share.own))
    whole = rows if is_plain else axis.conceal(rows, part.dim())
    if layout is None or (is_plain and list(layout) == list(range(part.dim()))):
        return whole
    return axes.allocate(whole, whole.shape, layout).copy_(whole)


def crosses_ranks(node: Any) -> bool:
    return hasattr(node, "debt")


def _own_rows(whole: Tensor, axis: Axis, share: Share) -> Tensor:
    part = whole.narrow(axis.dim, share.start, share.own)
    return part if part.is_contiguous() else part.clone()  # The model may call view() on it.


def _require_company() -> None:
    if lockstep.is_alone:
        raise RuntimeError(
            "backward() needs rows that other ranks computed, but those went another way through the script and have "
            "left. Make the script do the same in every process between a model call and its backward(), or run it "
            "without --auto."
        )


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, axis: Axis, share: Share) -> Tensor:
        ctx.axis, ctx.share = axis, share
        return whole.narrow(axis.dim, share.start, share.own).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        # Zeros for the other rows would keep the rule too, but the script may look at this gradient.
        return gather(grad / lockstep.size, ctx.axis, ctx.share), None, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor) -> Tensor:
        ctx.debt = _Debt()
        if ctx.needs_input_grad[0]:
            _debts.add(ctx.debt)
        _require_company()
        return hvd.allgather(part.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if not keeps_graph():
            _debts.discard(ctx.debt)
        return _Scatter.apply(grad)


class _Scatter(torch.autograd.Function):
    """A sum, and not just N times the own rows: that would need the ranks' gradients to be equal, not only right."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor) -> Tensor:
        _require_company()
        return hvd.reducescatter(whole.contiguous(), op=hvd.Sum)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Gather.apply(grad)
