"""The memory of a tensor, of which each rank holds one run of elements."""

import itertools
import weakref

import torch
from torch import Tensor

import halay.torch as hvd
from halay._auto import rows
from halay._auto.lockstep import lockstep
from halay._auto.shard import meetings

labels = itertools.count(1)
living: "weakref.WeakSet[Store]" = weakref.WeakSet()


class Store:
    def __init__(self, piece: Tensor, count: int, label: int | None = None) -> None:
        """What is computed from a store inherits its `label`, by which the ranks check that they mean the same."""
        self.piece, self.count = piece, count
        self.label = next(labels) if label is None else label
        living.add(self)

    def meet(self, action: str, note: meetings.Note = (0, 0)) -> list[meetings.Note]:
        return meetings.meet(f"{action} of spread tensor #{self.label} ({self.count:,} elements)", note)

    def exchange(self, action: str, number: float) -> list[float]:
        return [each for each, _ in self.meet(action, (number, 0))]

    def gather(self, first: int, end: int) -> tuple[Tensor, int]:
        """A copy of at least these elements, and the position of its first."""
        # In a split call each rank may ask for other elements.
        firsts, ends = zip(*self.meet("a use", (first, end)), strict=True)
        first, end = int(min(firsts)), int(max(ends))
        return hvd.allgather(self._overlap(first, end)[0]), first

    def keep(self, elements: Tensor, first: int) -> None:
        """Take this rank's part of a copy that has been written to."""
        own, start = self._overlap(first, first + len(elements))
        with torch.inference_mode(own.is_inference()):
            own.copy_(elements[start - first : start - first + len(own)])

    def average(self, elements: Tensor) -> "Store":
        """A store for the mean of the ranks' gradients of this one."""
        self.meet("the gradient")
        return Store(hvd.reducescatter(elements, op=hvd.Average), self.count, self.label)

    def _overlap(self, first: int, end: int) -> tuple[Tensor, int]:
        own_first, _ = rows.share(self.count, lockstep.rank, lockstep.size)
        start = max(first, own_first)
        return self.piece[start - own_first : max(end, start) - own_first], start


def own_part(elements: Tensor) -> Tensor:
    return elements.narrow(0, *rows.share(len(elements), lockstep.rank, lockstep.size))
