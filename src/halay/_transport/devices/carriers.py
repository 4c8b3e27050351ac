"""The two ways in which a device's tensors travel: through a torch back end, or through host memory.

Both have the data methods of `Transport`, with tensors for addresses, and work on the current stream.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from halay._request import unpack_layouts
from halay._transport.batches import batches, batches_by_layout
from halay._transport.devices import packing
from halay._transport.devices.encodings import ComplexProduct, Encoding, choose_encoding
from halay._transport.devices.watch import WatchedGroup
from halay._transport.interface import Transport
from halay._transport.torch_group import TorchGroup

Tensors: TypeAlias = Sequence[Tensor | None]

# The most that is joined for one launch. It bounds the extra memory on the device.
FUSED_BYTES = 64 << 20
_BYTE = torch.int8


class BackendCarrier:
    def __init__(self, group: WatchedGroup, device: torch.device, me: int, members: int) -> None:
        self._group = group
        self._device = device
        self._me = me
        self._members = members

    def allreduce(self, layouts: bytes, sources: Tensors, targets: Tensors) -> None:
        for layout, batch in batches_by_layout(layouts, sources, targets, FUSED_BYTES):
            encoding = choose_encoding(layout, self._members)
            inputs, outputs, sizes = zip(*batch, strict=True)
            lengths = [size // encoding.dtype.itemsize for size in sizes]
            wire = self._reduce(encoding, self._encode(encoding, inputs, outputs, lengths))
            packing.unpack(_as_integers(encoding.decode(wire)), outputs, lengths)

    def broadcast(self, layouts: bytes, sources: Tensors, targets: Tensors, root: int) -> None:
        sizes = [size for size, _ in unpack_layouts(layouts)]
        for batch in batches(enumerate(sizes), FUSED_BYTES):
            inputs = [sources[index] if self._me == root else None for index in batch]
            outputs, lengths = [targets[index] for index in batch], [sizes[index] for index in batch]
            if inputs[0] is not None and outputs[0] is None and len(batch) == 1:
                vector = packing.flatten(inputs[0], _BYTE, self._device)  # The root only reads.
            else:
                vector = packing.pack(inputs, outputs, lengths, _BYTE, self._device)
            self._group.run(TorchGroup.broadcast, vector, root)
            packing.unpack(vector, outputs, lengths)

    def reducescatter(self, layout: bytes, source: Tensors, target: Tensors, shares: Sequence[int]) -> None:
        ((size, kind),) = unpack_layouts(layout)
        if not size:
            return
        encoding = choose_encoding(kind, self._members)
        lengths = [share // encoding.dtype.itemsize for share in shares]
        wire = self._encode(encoding, source, [None], [sum(lengths)])
        parts = [length * encoding.width for length in lengths]
        if isinstance(encoding, ComplexProduct):
            mine = self._reduce(encoding, wire).split(parts)[self._me]
        else:
            mine = wire.new_empty(max(parts))
            self._group.run(TorchGroup.reducescatter, packing.pad(wire, parts), mine, encoding.op)
        if lengths[self._me]:
            packing.unpack(_as_integers(encoding.decode(mine[: parts[self._me]])), target, [lengths[self._me]])

    def allgather(self, source: Tensor, target: Tensor, shares: Sequence[int]) -> None:
        longest = max(shares)
        if not longest:
            return
        mine = packing.flatten(source, _BYTE, self._device)
        gathered = packing.pack([None], [target], [sum(shares)], _BYTE, self._device)
        if min(shares) == longest:
            self._group.run(TorchGroup.allgather_into, mine, gathered)
        else:
            table = mine.new_empty((self._members, longest))
            self._group.run(
                TorchGroup.allgather_into, torch.cat([mine, mine.new_zeros(longest - len(mine))]), table.view(-1)
            )
            torch.cat([row[:share] for row, share in zip(table, shares, strict=True)], out=gathered)
        packing.unpack(gathered, [target], [len(gathered)])

    def alltoall(
        self, source: Tensor, sent: Sequence[int], target: Tensor, received: Sequence[int], longest: int
    ) -> None:
        if not longest:
            return
        arrived = packing.pack([None], [target], [sum(received)], _BYTE, self._device)
        self._group.run(
            TorchGroup.alltoall, packing.flatten(source, _BYTE, self._device)[: sum(sent)], sent, arrived, received
        )
        packing.unpack(arrived, [target], [len(arrived)])

    def _encode(self, encoding: Encoding, sources: Tensors, targets: Tensors, lengths: Sequence[int]) -> Tensor:
        integers = packing.SIGNED[encoding.dtype.itemsize]
        values = encoding.prescale(packing.pack(sources, targets, lengths, integers, self._device).view(encoding.dtype))
        start = 0
        for is_absent, run in itertools.groupby(zip(sources, lengths, strict=True), lambda pair: pair[0] is None):
            end = start + sum(length for _, length in run)
            if is_absent:
                encoding.fill_identity(values[start:end])
            start = end
        return encoding.encode(values)

    def _reduce(self, encoding: Encoding, wire: Tensor) -> Tensor:
        if isinstance(encoding, ComplexProduct):
            wires = wire.new_empty(self._members * len(wire))
            self._group.run(TorchGroup.allgather_into, wire, wires)
            return encoding.combine(wires)
        self._group.run(TorchGroup.allreduce, wire, encoding.op)
        return wire


class StagingCarrier:
    """Its copies make the host wait for the device."""

    def __init__(self, host: Transport) -> None:
        self._host = host

    def allreduce(self, layouts: bytes, sources: Tensors, targets: Tensors) -> None:
        stage(sources, targets, lambda inputs, outputs: self._host.allreduce(layouts, inputs, outputs))

    def broadcast(self, layouts: bytes, sources: Tensors, targets: Tensors, root: int) -> None:
        stage(sources, targets, lambda inputs, outputs: self._host.broadcast(layouts, inputs, outputs, root))

    def reducescatter(self, layout: bytes, source: Tensors, target: Tensors, shares: Sequence[int]) -> None:
        stage(source, target, lambda inputs, outputs: self._host.reducescatter(layout, inputs, outputs, shares))

    def allgather(self, source: Tensor, target: Tensor, shares: Sequence[int]) -> None:
        stage([source], [target], lambda inputs, outputs: self._host.allgather(inputs[0], outputs[0], shares))

    def alltoall(
        self, source: Tensor, sent: Sequence[int], target: Tensor, received: Sequence[int], longest: int
    ) -> None:
        stage(
            [source],
            [target],
            lambda inputs, outputs: self._host.alltoall(inputs[0], sent, outputs[0], received, longest),
        )


def stage(sources: Tensors, targets: Tensors, move: Callable[[list[int | None], list[int | None]], object]) -> None:
    inputs = [None if source is None else _room_for(source).copy_(source) for source in sources]
    outputs = [
        None if target is None else copy if target is source else _room_for(target)
        for source, copy, target in zip(sources, inputs, targets, strict=True)
    ]
    move(*([None if copy is None else copy.data_ptr() for copy in copies] for copies in (inputs, outputs)))
    for target, result in zip(targets, outputs, strict=True):
        if target is not None and result is not None:
            packing.assign(target, result)


def _room_for(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def _as_integers(values: Tensor) -> Tensor:
    return values.view(packing.SIGNED[values.element_size()])
