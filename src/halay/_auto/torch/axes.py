"""Where in a tensor the rows of the batch lie."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from halay._auto.rows import Share


class Obstacle(Exception):
    """A call cannot be split by rows. The text completes "it is not split, because ..."."""


class Axis(NamedTuple):
    """A dimension may hold another beside the rows, as after `view(-1, width)`."""

    dim: int
    is_inner: bool = False  # Then the rows vary fastest, as in a flattened (time, batch).

    def expose(self, tensor: Tensor, rows: int) -> Tensor:
        """A view that has the rows first."""
        if tensor.shape[self.dim] == rows:
            return tensor.movedim(self.dim, 0)
        others = tensor.shape[self.dim] // rows
        sizes = (others, rows) if self.is_inner else (rows, others)
        return torch.unflatten(tensor, self.dim, sizes).movedim(self.dim + self.is_inner, 0)

    def conceal(self, exposed: Tensor, dims: int) -> Tensor:
        """The reverse, for a tensor of `dims` dimensions."""
        if exposed.dim() == dims:
            return exposed.movedim(0, self.dim)
        return exposed.movedim(0, self.dim + self.is_inner).flatten(self.dim, self.dim + 1)

    def take(self, whole: Tensor, share: Share) -> Tensor:
        return self.conceal(self.expose(whole, share.rows).narrow(0, share.start, share.own), whole.dim())

    def whole_size(self, shape: Sequence[int], share: Share) -> int:
        if self.dim >= len(shape) or shape[self.dim] % share.own:
            raise Obstacle("its tensors don't keep their rows in the same place from call to call")
        return shape[self.dim] // share.own * share.rows

    def whole_shape(self, shape: Sequence[int], share: Share) -> list[int]:
        return [*shape[: self.dim], self.whole_size(shape, share), *shape[self.dim + 1 :]]


def find(whole: Sequence[int], part: Sequence[int], share: Share, is_inner: bool, what: str) -> Axis | None:
    """From a tensor's shape for the whole batch and for a share. None if it is the same for all rows."""
    if tuple(whole) == tuple(part):
        return None
    dims = [dim for dim, (a, b) in enumerate(zip(whole, part, strict=False)) if a != b]
    if len(whole) == len(part) and len(dims) == 1:
        others, remainder = divmod(whole[dims[0]], share.rows)
        if not remainder and part[dims[0]] == others * share.own:
            return Axis(dims[0], is_inner and others > 1)
    raise Obstacle(f"{what} has shape {tuple(whole)} for {share.rows} rows, and {tuple(part)} for {share.own}")


def layout_of(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions from the outermost in memory. Random numbers are drawn in that order, and `view` depends on it."""
    if tensor.is_contiguous():
        return tuple(range(tensor.dim()))
    return tuple(sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim]))


def allocate(like: Tensor, shape: Sequence[int], layout: Sequence[int]) -> Tensor:
    if len(layout) != len(shape):
        raise Obstacle("its tensors don't keep their number of dimensions from call to call")
    return torch.empty_permuted(list(shape), list(layout), dtype=like.dtype, device=like.device)
