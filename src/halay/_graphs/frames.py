"""The inputs and outputs of one op, as raw memory."""

import abc
import ctypes
import functools
import math
import struct
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, NoReturn, cast

from halay._api.signatures import Form
from halay._request import Address

INT32 = ("int32", 4)


class Dtypes:
    """A framework's codes for element types. A dtype here is a name and a size."""

    def __init__(self, dtypes: Mapping[int, tuple[str, int]]) -> None:
        self._dtypes = dtypes
        # Forms come packed as in native/graphs.h.
        self.unpack = functools.lru_cache(512)(self._unpack)

    def _unpack(self, packed: bytes) -> tuple[Form, ...]:
        numbers = iter(memoryview(packed).cast("q"))
        return tuple((self._dtypes.get(code), tuple([next(numbers) for _ in range(next(numbers))])) for code in numbers)


class Frame(abc.ABC):
    # Whether the outputs' shapes were fixed before the op ran.
    has_fixed_shapes: bool
    # As in `Signature`.
    devices: tuple[str, ...] = ()

    def __init__(self, forms: tuple[Form, ...], sources: Sequence[Address]) -> None:
        self.forms = forms
        self.sources = sources

    @abc.abstractmethod
    def output(self, index: int, shape: Sequence[int]) -> Address:
        """The address of an output, which has this shape."""

    @abc.abstractmethod
    def outputs_like_inputs(self) -> Sequence[Address]:
        """The addresses of outputs of the inputs' forms. An output may take the place of its input."""

    def inputs(self) -> list["RawTensor"]:
        return [RawTensor(*form, self.sources[index], self, index) for index, form in enumerate(self.forms)]

    def write_counts(self, index: int, shape: Sequence[int], counts: Iterable[int]) -> None:
        packed = struct.pack(f"={math.prod(shape)}i", *counts)
        ctypes.memmove(cast(int, self.output(index, shape)), packed, len(packed))


def check_compiled_shape(compiled: tuple[int, ...], shape: Sequence[int]) -> None:
    if compiled != tuple(shape):
        raise ValueError(
            f"This function was compiled for a result of shape {compiled}, but the job now gives {tuple(shape)}. "
            "Compile it again after the job's size has changed."
        )


class RawTensor(NamedTuple):
    dtype: Hashable
    shape: tuple[int, ...]
    pointer: Address
    frame: Frame
    # Its result is the output with this index.
    position: int

    def read_counts(self) -> list[int]:
        if self.dtype != INT32 or len(self.shape) != 1:
            raise ValueError(f"alltoall's splits must be a vector of int32, not of shape {self.shape}.")
        return list(struct.unpack(f"={self.shape[0]}i", ctypes.string_at(cast(int, self.pointer), 4 * self.shape[0])))


class RawAdapter:
    """A graph's tensors always have an address, and the graph keeps them alive."""

    def address(self, tensor: RawTensor, writable: bool = False) -> Address:
        return tensor.pointer

    def empty(self, like: RawTensor, shape: Sequence[int]) -> RawTensor:
        return like._replace(shape=tuple(shape), pointer=like.frame.output(like.position, shape))

    def hold(self, tensor: RawTensor) -> None:
        return None

    def describe(self, dtype: Hashable) -> tuple[str, int]:
        if dtype is None:
            raise TypeError("This element type cannot travel. Cast it; for strings use the object collectives.")
        return cast(tuple[str, int], dtype)

    def _is_never_staged(self, *arguments: object) -> NoReturn:
        raise AssertionError("raw tensors are always addressable")

    stage = unstage = assign = counts = _is_never_staged


adapter = RawAdapter()
