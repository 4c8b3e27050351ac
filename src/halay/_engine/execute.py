"""Turns agreed calls into transport calls."""

from collections.abc import Sequence
from typing import NamedTuple

from halay._plan.fusion import fuse, travelling_tensors
from halay._plan.members import Members
from halay._request import Address, Addresses, Kind, Payloads, Request, Signature, divide_rows, unpack_counts
from halay._transport.interface import Transport


class Agreed(NamedTuple):
    signature: Signature
    payloads: Payloads
    # None on a member that has joined.
    request: Request | None

    def addresses(self) -> tuple[Addresses, Addresses]:
        if self.request is None:
            nothing = [None] * len(self.signature.tensors)
            return nothing, nothing
        if self.request.prepare is not None:
            return self.request.prepare(self.payloads)
        return self.request.sources, self.request.targets


class Executor:
    def __init__(self, transport: Transport, members: Members, me: int) -> None:
        self._transport = transport
        self._members = members
        self._me = me

    def run_all(self, calls: Sequence[Agreed]) -> None:
        for group in fuse([call.signature for call in calls]):
            self.run(*(calls[index] for index in group))

    def run(self, call: Agreed, *fused: Agreed) -> None:
        kind = call.signature.kind
        if kind is Kind.ALLREDUCE:
            self._transport.allreduce(*_concatenate(call, *fused))
        elif kind is Kind.BROADCAST:
            root = self._members.ranks.index(call.signature.root)
            self._transport.broadcast(*_concatenate(call, *fused), root)
        elif kind is Kind.ALLGATHER:
            self._allgather(call)
        elif kind is Kind.ALLTOALL:
            self._alltoall(call)
        elif kind is Kind.REDUCESCATTER:
            self._reducescatter(call)

    def _allgather(self, call: Agreed) -> None:
        sources, targets = call.addresses()
        rows = [unpack_counts(payload) for payload in call.payloads]
        for index, spec in enumerate(call.signature.tensors):
            row_bytes = spec.row_bytes
            self._transport.allgather(sources[index], targets[index], [row[index] * row_bytes for row in rows])

    def _alltoall(self, call: Agreed) -> None:
        (source,), (target,) = call.addresses()
        row_bytes = call.signature.tensors[0].row_bytes
        splits = [unpack_counts(payload) for payload in call.payloads]
        sent = [rows * row_bytes for rows in splits[self._me]]
        received = [theirs[self._me] * row_bytes for theirs in splits]
        self._transport.alltoall(source, sent, target, received, max(map(max, splits)) * row_bytes)

    def _reducescatter(self, call: Agreed) -> None:
        sources, targets = call.addresses()
        for index, spec in enumerate(call.signature.tensors):
            row_bytes = spec.row_bytes
            shares = [rows * row_bytes for rows in divide_rows(spec.shape[0], len(self._members))]
            self._transport.reducescatter(call.signature.layout(index), [sources[index]], [targets[index]], shares)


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
