"""Gets a call's tensors into memory that the engine can address, and the results back out."""

import math
from collections.abc import Iterable, Sequence
from typing import Generic

from halay._api.adapter import Adapter, T
from halay._request import Address, Memory, OnDevice, device_types


class Operands(Generic[T]):
    def __init__(self, adapter: Adapter[T], tensors: Iterable[T], writable: bool = False) -> None:
        self._adapter = adapter
        self.given = list(tensors)
        # The same tensors, or copies of those that the engine cannot address.
        self.hosts = self.given.copy()
        self.sources = [adapter.address(tensor, writable) for tensor in self.given]
        self.outputs: list[T] = []
        self._staged: list[int] = []
        if None in self.sources:
            self._stage([index for index, source in enumerate(self.sources) if source is None])
        self.forms = tuple([(tensor.dtype, tensor.shape) for tensor in self.hosts])
        self.devices = device_types(self.sources)

    def separate(self, itemsizes: Iterable[int]) -> None:
        """Stage tensors that share memory, as reducing them in place would count the shared part twice."""
        spans = sorted(
            (*_span(_memory(source), itemsize * math.prod(shape)), index)
            for index, (source, itemsize, (_, shape)) in enumerate(
                zip(self.sources, itemsizes, self.forms, strict=True)
            )
            if source and 0 not in shape
        )
        end, overlapping = 0, []
        for first, last, index in spans:
            if first < end:
                overlapping.append(index)
            else:
                end = last
        self._stage(overlapping)

    def allocate(self, shapes: Iterable[Sequence[int]]) -> list[Address | None]:
        adapter = self._adapter
        self.outputs = [adapter.empty(like, shape) for like, shape in zip(self.hosts, shapes, strict=True)]
        return [adapter.address(output) for output in self.outputs]

    def results(self) -> list[T]:
        for index in self._staged:
            self.outputs[index] = self._adapter.unstage(self.outputs[index], self.given[index])
        return self.outputs

    def results_in_place(self) -> list[T]:
        for index in self._staged:
            self._adapter.assign(self.given[index], self.hosts[index])
        return self.given

    def hold(self) -> object:
        return self, [self._adapter.hold(tensor) for tensor in self.hosts]

    def _stage(self, indices: list[int]) -> None:
        for index in indices:
            self.hosts[index] = self._adapter.stage(self.given[index])
            self.sources[index] = self._adapter.address(self.hosts[index])
        self._staged += indices


def check_distinct_elements(address: Address | None) -> None:
    if has_shared_elements(address):
        raise ValueError(
            "Some elements of this tensor share memory, as after expand(), so it cannot be reduced in "
            "place. Use the call without the underscore, or pass a copy."
        )


def has_shared_elements(address: Address | None) -> bool:
    """True for a view such as `expand` makes, which has no room for a result."""
    address = address and _memory(address)
    if not isinstance(address, tuple) or 0 in address[2]:
        return False
    _, extent, shape, strides = address
    for stride, length in sorted((abs(s), n) for s, n in zip(strides, shape, strict=True) if n > 1):
        if stride < extent:
            return True
        extent += stride * (length - 1)
    return False


def _memory(address: Address) -> Memory:
    return address.memory if isinstance(address, OnDevice) else address


def _span(address: Memory, size: int) -> tuple[int, int]:
    if isinstance(address, int):
        return address, address + size
    pointer, itemsize, shape, strides = address
    reaches = [stride * (length - 1) for stride, length in zip(strides, shape, strict=True)]
    return pointer + sum(r for r in reaches if r < 0), pointer + itemsize + sum(r for r in reaches if r > 0)
