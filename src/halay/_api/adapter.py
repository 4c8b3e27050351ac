"""All that the shared code needs to know about a framework's tensors."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Protocol, TypeVar

from halay._request import Address


class TensorLike(Protocol):
    @property
    def dtype(self) -> Hashable: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


T = TypeVar("T", bound=TensorLike)


class Adapter(Hashable, Protocol[T]):
    def address(self, tensor: T, writable: bool = False) -> Address | None:
        """Where the elements lie, or None if they must be staged. Raises for what is no dense tensor."""

    def stage(self, tensor: T) -> T:
        """A contiguous copy that has an address."""

    def unstage(self, result: T, like: T) -> T:
        """`result` on the device of `like`."""

    def assign(self, tensor: T, result: T) -> None: ...

    def empty(self, like: T, shape: Sequence[int]) -> T:
        """A contiguous tensor with the dtype and device of `like`, which has an address."""

    def hold(self, tensor: T) -> object:
        """Keeps the memory alive, whatever the script does to `tensor`."""

    def describe(self, dtype: Hashable) -> tuple[str, int]:
        """The name and size of an element type. Names are NumPy's."""

    def counts(self, values: Sequence[int], like: object) -> T:
        """An int32 vector, on the device of `like` if that is a tensor."""


class QuickAdapter(Adapter[T], Protocol[T]):
    """For a framework whose blocking calls may take the core's shortcut."""

    def readers(self) -> Mapping[type, object]:
        """How the core finds the memory of tensors of each exact type.

        A reader is None for the buffer protocol, the capsule of DLPack's exchange API, or a function that returns the
        pointer and then the shape if the tensor is contiguous in host memory.
        """

    def doubts(self, like: T, in_place: bool) -> tuple[Callable[[T], object], ...]:
        """What a reader does not see. A tensor of this dtype takes the shortcut only if all of these return False."""

    def allocator(self, like: T, shape: tuple[int, ...]) -> Callable[[T], T]:
        """`empty`, at its quickest for tensors of this dtype and shape."""
