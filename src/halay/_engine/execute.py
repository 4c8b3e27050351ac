"""Turns agreed calls into transport calls."""

import functools
from array import array
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from halay._engine.devices import Devices
from halay._native import address_of
from halay._plan import balance
from halay._plan.fusion import fuse, travelling_tensors
from halay._plan.members import Members
from halay._request import (
    Address,
    Addresses,
    Kind,
    Payloads,
    ReduceOp,
    Request,
    Signature,
    divide_rows,
    pack_counts,
    unpack_counts,
)
from halay._transport.interface import Transport

if TYPE_CHECKING:
    from halay._transport.devices.transport import DeviceTransport


class Agreed(NamedTuple):
    signature: Signature
    payloads: Payloads
    # None on a member that has joined.
    request: Request | None

    def addresses(self) -> tuple[Addresses, Addresses]:
        if self.request is None:
            nothing = [None] * len(self.signature.tensors)
            return nothing, nothing
        if self.request.prepare is None:
            return self.request.sources, self.request.targets
        if self.request.handover is None:
            return self.request.prepare(self.payloads)
        return self.request.handover.prepare(functools.partial(self.request.prepare, self.payloads))


class Executor:
    def __init__(self, transport: Transport, devices: Devices, members: Members, me: int) -> None:
        self._transport = transport
        self._devices = devices
        self._members = members
        self._me = me

    def run_all(self, calls: Sequence[Agreed]) -> None:
        for group in fuse([call.signature for call in calls], self._members.spans_hosts):
            self.run(*(calls[index] for index in group))

    def run(self, call: Agreed, *fused: Agreed) -> None:
        kind = call.signature.kind
        if call.signature.op is ReduceOp.Adasum:
            self._adasum(call)
        elif kind is Kind.ALLREDUCE:
            for transport, layouts, sources, targets in self._divide(call, *fused):
                transport.allreduce(layouts, sources, targets)
        elif kind is Kind.BROADCAST:
            root = self._members.ranks.index(call.signature.root)
            for transport, layouts, sources, targets in self._divide(call, *fused):
                transport.broadcast(layouts, sources, targets, root)
        elif kind is Kind.ALLGATHER:
            self._allgather(call)
        elif kind is Kind.ALLTOALL:
            self._alltoall(call)
        elif kind is Kind.REDUCESCATTER:
            self._reducescatter(call)

    def _divide(self, *calls: Agreed) -> Iterator[tuple["Transport | DeviceTransport", bytes, Addresses, Addresses]]:
        """The tensors that travel, for each transport that carries some."""
        if not calls[0].signature.devices:
            yield self._transport, *_concatenate(*calls)
            return
        parts: dict[str, list[tuple[bytes, Address | None, Address | None]]] = {}
        for call in calls:
            sources, targets = call.addresses()
            chosen = travelling_tensors(call.payloads)
            for index in range(len(sources)) if chosen is None else chosen:
                entry = call.signature.layout(index), sources[index], targets[index]
                parts.setdefault(call.signature.devices[index], []).append(entry)
        for device_type, entries in parts.items():
            layouts, sources, targets = zip(*entries, strict=True)
            transport = self._devices.transport(device_type, sources) if device_type else self._transport
            yield transport, b"".join(layouts), sources, targets

    def _carrier(self, call: Agreed, index: int, source: Address | None) -> "Transport | DeviceTransport":
        devices = call.signature.devices
        return self._devices.transport(devices[index], [source]) if devices and devices[index] else self._transport

    def _adasum(self, call: Agreed) -> None:
        from halay._transport.adasum.collective import Adasum  # It loads NumPy.

        adasum = Adasum(self._transport, self._me, len(self._members), self._members.spans_hosts)
        for carrier, layouts, sources, targets in self._divide(call):
            adasum.allreduce(carrier, layouts, sources, targets)

    def _allgather(self, call: Agreed) -> None:
        sources, targets = call.addresses()
        rows = [unpack_counts(payload) for payload in call.payloads]
        for index, spec in enumerate(call.signature.tensors):
            row_bytes, source, target = spec.row_bytes, sources[index], targets[index]
            shares = [row[index] * row_bytes if row else 0 for row in rows]
            if call.request is None:  # A member that has joined may still have to pass the rows on.
                scratch = bytearray(sum(shares))
                source = target = address_of(scratch)
            self._carrier(call, index, source).allgather(source, target, shares)

    def _alltoall(self, call: Agreed) -> None:
        assert call.request is not None  # The matcher refuses an alltoall once a member has joined.
        splits = call.request.splits
        if call.request.expected:
            self._alltoall_as_expected(call, call.request)
            return
        least, most = zip(*map(unpack_counts, call.payloads), strict=True)
        rows = most if least == most else self._swap_counts(splits)
        (source,), (target,) = call._replace(payloads=[pack_counts([count]) for count in rows]).addresses()
        row_bytes = call.signature.tensors[0].row_bytes
        sent, received = [count * row_bytes for count in splits], [count * row_bytes for count in rows]
        self._carrier(call, 0, source).alltoall(source, sent, target, received, max(most) * row_bytes)

    def _alltoall_as_expected(self, call: Agreed, request: Request) -> None:
        most, does_fit = balance.read(call.payloads)
        if not does_fit:
            request.misfit = self._find_misfit(request)
            return
        row_bytes = call.signature.tensors[0].row_bytes
        (source,), (target,) = call.addresses()
        sent, received = ([count * row_bytes for count in rows] for rows in (request.splits, request.expected))
        self._carrier(call, 0, source or target).alltoall(source, sent, target, received, most * row_bytes)

    def _find_misfit(self, request: Request) -> str:
        """Every member names the same pair."""
        size = len(self._members)
        counts = zip(range(size), self._swap_counts(request.splits), request.expected, strict=True)
        own, table = array("q", next((c for c in counts if c[1] != c[2]), (0, 0, 0))), array("q", [0] * 3 * size)
        self._transport.allgather(address_of(own), address_of(table), [3 * own.itemsize] * size)
        receiver = next(member for member in range(size) if table[3 * member + 1] != table[3 * member + 2])
        sender, sent, expected = table[3 * receiver : 3 * receiver + 3]
        return (
            f"{self._members.describe([sender])} sends {sent} element(s) to {self._members.describe([receiver])}, "
            f"which expects {expected}"
        )

    def _swap_counts(self, counts: Sequence[int]) -> Sequence[int]:
        """What each member has for this one. Posting all counts to all would grow with the square of the members."""
        ours, theirs = array("q", counts), array("q", counts)
        each = [ours.itemsize] * len(counts)
        self._transport.alltoall(address_of(ours), each, address_of(theirs), each, ours.itemsize)
        return theirs

    def _reducescatter(self, call: Agreed) -> None:
        sources, targets = call.addresses()
        splits = call.request.splits if call.request else ()
        for index, spec in enumerate(call.signature.tensors):
            row_bytes = spec.row_bytes
            shares = [rows * row_bytes for rows in splits or divide_rows(spec.shape[0], len(self._members))]
            transport = self._carrier(call, index, sources[index])
            transport.reducescatter(call.signature.layout(index), [sources[index]], [targets[index]], shares)


def _concatenate(*calls: Agreed) -> tuple[bytes, Addresses, Addresses]:
    layouts = []
    all_sources: list[Address | None] = []
    all_targets: list[Address | None] = []
    for call in calls:
        sources, targets = call.addresses()
        chosen = travelling_tensors(call.payloads)
        if chosen is None:
            layouts.append(call.signature.layouts)
            all_sources += sources
            all_targets += targets
        else:
            layouts += [call.signature.layout(index) for index in chosen]
            all_sources += [sources[index] for index in chosen]
            all_targets += [targets[index] for index in chosen]
    return b"".join(layouts), all_sources, all_targets
