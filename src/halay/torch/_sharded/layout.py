"""Which member of the process set has which elements."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from halay._request import divide_rows


class Span(NamedTuple):
    """Some of a parameter's elements, counted in the order of its memory."""

    member: int
    start: int
    stop: int


class Form(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    shape: torch.Size
    # The dimensions from the outermost in memory to the innermost. Empty for a contiguous tensor.
    order: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Form":
        order = () if tensor.is_contiguous() else sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        return cls(tensor.dtype, tensor.device, tensor.shape, tuple(order))

    def in_memory_order(self, tensor: Tensor) -> Tensor:
        return tensor.permute(self.order) if self.order else tensor

    def flatten(self, tensor: Tensor) -> Tensor:
        """For the parameter itself this is a view."""
        return self.in_memory_order(tensor.to_dense() if tensor.is_sparse else tensor).reshape(-1)

    def unflatten(self, flat: Tensor) -> Tensor:
        if not self.order:
            return flat.view(self.shape)
        inverse = sorted(range(len(self.order)), key=self.order.__getitem__)
        return flat.view([self.shape[dim] for dim in self.order]).permute(inverse)


class Cut(NamedTuple):
    """A parameter that has been dealt out."""

    form: Form
    spans: list[Span]
    # This member's span, and a view of its elements. That stands for the parameter in the update.
    own: Span | None
    piece: Tensor | None


def deal(sizes: Sequence[int], members: int) -> list[list[Span]]:
    """Lay tensors end to end, and give each member an equal stretch. So at most `members - 1` of them are divided."""
    member, room = 0, divide_rows(sum(sizes), members)
    dealt: list[list[Span]] = []
    for size in sizes:
        dealt.append([])
        start = 0
        while start < size:
            while not room[member]:
                member += 1
            count = min(size - start, room[member])
            dealt[-1].append(Span(member, start, start + count))
            room[member] -= count
            start += count
    return dealt
