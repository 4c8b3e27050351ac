"""The memory of a tensor, of which each rank holds one run of elements."""

import itertools
import weakref

import torch
from torch import Tensor

import halay.torch as hvd
from halay._auto.rows import own_share
from halay._auto.shard import _compat, meetings

labels = itertools.count(1)
living: "weakref.WeakSet[Store]" = weakref.WeakSet()
# Their pieces lie within whole, plain tensors, which the script may still read and write.
_lodgers: "weakref.WeakSet[Store]" = weakref.WeakSet()


class Store:
    def __init__(self, piece: Tensor, count: int, label: int | None = None) -> None:
        """What is computed from a store inherits its `label`, by which the ranks check that they mean the same."""
        self.piece, self.count = piece, count
        self.label = next(labels) if label is None else label
        # Whether it is a lodger on any rank. The garbage collector may end that at another time on each.
        self._may_lodge = False
        living.add(self)

    def lodge_in(self, elements: Tensor) -> None:
        """Share the memory of a plain tensor that every rank has, so that a write to either reaches the other."""
        self.piece, self._may_lodge = own_part(elements).data, True
        _lodgers.add(self)

    def lodging(self) -> Tensor:
        """All elements as a plain tensor that shares this store's memory. All ranks must call this."""
        elements, _ = self.gather(0, self.count)
        if self not in _lodgers:
            self.lodge_in(elements)
        return self._around_piece()

    def after_write(self) -> None:
        """This rank has written only its piece, but the script can see the others' too through a plain tensor."""
        if not self._may_lodge:
            return
        self.move_out_if_free()
        if self not in _lodgers and meetings.where_cut_off():
            return
        self._may_lodge = any(self.exchange("a write", self in _lodgers))
        if self._may_lodge:
            elements, _ = self.gather(0, self.count)
            if self in _lodgers:
                with torch.inference_mode(self.piece.is_inference()):
                    self._around_piece().copy_(elements)

    def move_out_if_free(self) -> None:
        if self in _lodgers and not _compat.shares_memory(self.piece):
            _lodgers.discard(self)
            with torch.inference_mode(self.piece.is_inference()):
                self.piece = self.piece.clone()

    def clone(self) -> "Store":
        return Store(self.piece.clone(), self.count)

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
        """A store for the mean of the ranks' gradients of a tensor in this one, which may show only a part of it."""
        self.meet("the gradient")
        return Store(hvd.reducescatter(elements, op=hvd.Average), len(elements), self.label)

    def _around_piece(self) -> Tensor:
        own_first = own_share(self.count).start
        return self.piece.as_strided([self.count], [1], self.piece.storage_offset() - own_first).data

    def _overlap(self, first: int, end: int) -> tuple[Tensor, int]:
        own_first = own_share(self.count).start
        start = max(first, own_first)
        return self.piece[start - own_first : max(end, start) - own_first], start


class Reinterpreted(Store):
    """Another store's memory as elements of another type. These may straddle two ranks, so its own piece is empty."""

    def __init__(self, base: Store, dtype: torch.dtype) -> None:
        self._base: Store = base._base if isinstance(base, Reinterpreted) else base
        self._size, self._base_size = dtype.itemsize, self._base.piece.element_size()
        count = self._base.count * self._base_size // self._size
        super().__init__(base.piece.new_empty(0, dtype=dtype), count, base.label)

    def gather(self, first: int, end: int) -> tuple[Tensor, int]:
        elements, first = self._base.gather(
            first * self._size // self._base_size, -(-end * self._size // self._base_size)
        )
        return elements.view(self.piece.dtype), first * self._base_size // self._size

    def keep(self, elements: Tensor, first: int) -> None:
        self._base.keep(elements.view(self._base.piece.dtype), first * self._size // self._base_size)

    def lodging(self) -> Tensor:
        return self._base.lodging()[: self.count * self._size // self._base_size].view(self.piece.dtype)

    def after_write(self) -> None:
        self._base.after_write()

    def clone(self) -> Store:
        return Reinterpreted(self._base.clone(), self.piece.dtype)


def lodger_of(elements: Tensor, label: int | None) -> Store:
    """Tied weights get the same one. Two would keep each other from moving out."""
    piece = own_part(elements)

    def place(tensor: Tensor) -> tuple[object, ...]:
        return _compat.storage_key(tensor.untyped_storage()), tensor.storage_offset(), tensor.dtype

    for store in _lodgers:
        if store.count == len(elements) and place(store.piece) == place(piece):
            return store
    store = Store(piece, len(elements), label)
    store.lodge_in(elements)
    return store


def free_lodgings() -> None:
    """Drop the whole tensors that the script no longer holds."""
    for store in list(_lodgers):
        store.move_out_if_free()


def own_part(elements: Tensor) -> Tensor:
    _, start, count = own_share(len(elements))
    return elements.narrow(0, start, count)
