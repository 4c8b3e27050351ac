"""Each member gets one share of everyone's tensors, combines it, and hands the result to all.

So a member's work, traffic and memory are those of its own tensors, and every element is computed only once.
"""

import itertools
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from halay._native import address_of
from halay._request import LAYOUT, REDUCIBLE_DTYPES, Address, Addresses, Layout, ReduceOp
from halay._transport.adasum import arithmetic
from halay._transport.adasum.arithmetic import Array
from halay._transport.batches import batches_by_layout
from halay._transport.interface import Transport
from halay._transport.rehearsal import Rehearsal

if TYPE_CHECKING:
    from halay._transport.between.transport import BetweenHosts
    from halay._transport.devices.transport import DeviceTransport

# Tensors are joined up to this size, which bounds the extra memory.
_BATCH_BYTES = 16 << 20
# Between hosts, a leader holds what all of its host's members send in one call.
_CALL_BYTES = 8 << 20
_ITEMSIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


class _Tensor(NamedTuple):
    source: Address | None
    target: Address | None
    length: int


class Adasum:
    def __init__(self, host: Transport, me: int, members: int, spans_hosts: bool) -> None:
        self._host = host
        self._me = me
        self._members = members
        self._spans_hosts = spans_hosts

    def allreduce(
        self, carrier: "Transport | DeviceTransport", layouts: bytes, sources: Addresses, targets: Addresses
    ) -> None:
        """Tensors on devices are averaged within each host first, as Horovod's are with NCCL."""
        is_on_device = carrier is not self._host
        if self._members == 1 or isinstance(self._host, Rehearsal) or (is_on_device and not self._spans_hosts):
            carrier.allreduce(_as_averages(layouts), sources, targets)
        elif is_on_device:
            hosts = cast("BetweenHosts", self._host).members_by_host()
            cast("DeviceTransport", carrier).in_host_memory(
                sources, targets, lambda inputs, outputs: self._reduce_all(layouts, inputs, outputs, hosts)
            )
        else:
            self._reduce_all(layouts, sources, targets, None)

    def _reduce_all(
        self, layouts: bytes, sources: Addresses, targets: Addresses, hosts: Sequence[Sequence[int]] | None
    ) -> None:
        with np.errstate(all="ignore"):  # An overflow shows in the result, as it does in a sum.
            for layout, batch in batches_by_layout(layouts, sources, targets, _BATCH_BYTES):
                tensors = [_Tensor(source, target, size // _ITEMSIZES[layout.dtype]) for source, target, size in batch]
                self._reduce(layout, tensors, hosts)

    def _reduce(self, layout: Layout, tensors: Sequence[_Tensor], hosts: Sequence[Sequence[int]] | None) -> None:
        bounds = list(itertools.pairwise(itertools.accumulate((tensor.length for tensor in tensors), initial=0)))
        share = -(-bounds[-1][1] // self._members)
        # Zeros change nothing, so they pad the last share, and stand in for a member that has joined.
        joined = np.zeros((self._members, share), f"u{_ITEMSIZES[layout.dtype]}")
        parts = [joined.reshape(-1)[start:end] for start, end in bounds]
        for tensor, part in zip(tensors, parts, strict=True):
            if tensor.source is not None:
                source = _view(tensor.source, part)
                part.reshape(source.shape)[...] = source

        table = arithmetic.widen(self._swap(joined), layout.dtype)
        arithmetic.scale(table, layout.prescale)
        result = self._fold(table if hosts is None else arithmetic.average_rows(table, hosts), bounds)
        arithmetic.scale(result, layout.postscale)
        mine = arithmetic.narrow(result, layout.dtype)
        self._host.allgather(address_of(mine), address_of(joined), [mine.nbytes] * self._members)

        for tensor, part in zip(tensors, parts, strict=True):
            if tensor.target is not None:
                target = _view(tensor.target, part)
                target[...] = part.reshape(target.shape)

    def _swap(self, outgoing: Array) -> Array:
        """Row i goes to member i, and row i of the result comes from it."""
        incoming = np.empty_like(outgoing)
        step = max(_CALL_BYTES // self._members // outgoing.itemsize, 1)
        for start in range(0, outgoing.shape[1], step):
            sent, received = outgoing[:, start : start + step], incoming[:, start : start + step]
            each = [sent[0].nbytes] * self._members
            self._host.alltoall(_address(sent), each, _address(received), each, each[0])
        return incoming

    def _fold(self, table: Array, bounds: Sequence[tuple[int, int]]) -> Array:
        share = table.shape[1]
        first = self._me * share
        mine = [(start, end) for start, end in bounds if start < first + share and end > first]
        # Only the products of a tensor that lies in several shares need the other members.
        divided = [(start, end) for start, end in bounds if start // share != (end - 1) // share]
        places = {tensor: place for place, tensor in enumerate(divided)}
        ours = [index for index, tensor in enumerate(mine) if tensor in places]
        theirs = [places[mine[index]] for index in ours]

        def complete(products: Array) -> None:
            if divided:
                sums = np.zeros((len(divided), *products.shape[1:]))
                sums[theirs] = products[ours]
                layout = LAYOUT.pack(sums.nbytes, REDUCIBLE_DTYPES.index("float64"), ReduceOp.Sum, 1, 1)
                self._host.allreduce(layout, [address_of(sums)], [address_of(sums)])
                products[ours] = sums[theirs]

        spans = [(max(start - first, 0), min(end - first, share)) for start, end in mine]
        return arithmetic.fold(table, spans, complete)


def _as_averages(layouts: bytes) -> bytes:
    return b"".join(
        LAYOUT.pack(size, dtype, ReduceOp.Average, *scales) for size, dtype, _, *scales in LAYOUT.iter_unpack(layouts)
    )


def _address(array: Array) -> Address:
    return address_of(array), array.itemsize, array.shape, array.strides


def _view(address: Address, like: Array) -> Array:
    """The tensor's own memory, with as many elements as the vector `like`, and of its type."""
    assert isinstance(address, int | tuple)
    pointer, _, shape, strides = address if isinstance(address, tuple) else (address, 0, like.shape, like.strides)
    described = {"version": 3, "data": (pointer, False), "typestr": like.dtype.str, "shape": shape, "strides": strides}
    return np.asarray(types.SimpleNamespace(__array_interface__=described))
