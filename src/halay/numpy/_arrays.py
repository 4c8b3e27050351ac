"""NumPy arrays as the shared code sees them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from halay._native import address_of
from halay._request import Address

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]


class ArrayAdapter:
    def address(self, tensor: Array, writable: bool = False) -> Address | None:
        if type(tensor) is not np.ndarray and not _is_array(tensor, writable):
            return None
        flags = tensor.flags
        if writable and not flags.writeable:
            raise ValueError("This array is read-only, and the call works in place. Pass a copy.")
        if not tensor.dtype.isnative:
            return None
        pointer = address_of(tensor)
        return pointer if flags.c_contiguous else (pointer, tensor.itemsize, tensor.shape, tensor.strides)

    def stage(self, tensor: Array) -> Array:
        array = np.asarray(tensor)
        return array.astype(array.dtype.newbyteorder("="), order="C")

    def unstage(self, result: Array, like: Array) -> Array:
        return result

    def assign(self, tensor: Array, result: Array) -> None:
        np.copyto(tensor, result)

    def empty(self, like: Array, shape: Sequence[int]) -> Array:
        return np.empty(shape, like.dtype)

    def readers(self) -> Mapping[type, object]:
        return {np.ndarray: None}

    def doubts(self, like: Array, in_place: bool) -> tuple[Callable[[Array], object], ...]:
        return ()

    def allocator(self, like: Array, shape: tuple[int, ...]) -> Callable[[Array], Array]:
        dtype = like.dtype
        return lambda _: np.empty(shape, dtype)

    def hold(self, tensor: Array) -> object:
        return tensor

    def describe(self, dtype: Hashable) -> tuple[str, int]:
        known = cast("np.dtype[Any]", dtype)
        if known.hasobject:
            raise TypeError(
                "This is not an array of plain values. For objects use allgather_object or broadcast_object."
            )
        return str(known), known.itemsize

    def counts(self, values: Sequence[int], like: object) -> Array:
        return np.array(values, np.int32)


def _is_array(value: object, writable: bool) -> bool:
    """False for numbers and lists, which are converted."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("A masked array would lose its mask. Pass array.filled(...) instead.")
    if writable and not isinstance(value, np.ndarray):
        raise TypeError(f"An in-place call needs a NumPy array, not {type(value).__name__}.")
    return isinstance(value, np.ndarray)
