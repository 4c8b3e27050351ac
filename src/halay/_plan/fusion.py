"""Which tensors travel, and which travel together."""

import itertools
from collections.abc import Iterator, Sequence

from halay._request import LAYOUT, Kind, Payloads, ReduceOp, Signature

# A network's order of addition depends on what travels together, and which calls are ready together depends on timing.
# A call of this size gains little from company, so it goes alone and gets the same bits in every run.
_ALONE_BETWEEN_HOSTS = 1 << 20


def fuse(signatures: Sequence[Signature], spans_hosts: bool = False) -> Iterator[list[int]]:
    """Groups of neighbours that one transport call can carry, as indices. Order is kept."""

    def route(index: int) -> object:
        signature = signatures[index]
        can_share = signature.kind in (Kind.ALLREDUCE, Kind.BROADCAST)
        # Adasum's rounding depends on what travels together, on one host too.
        if signature.call or signature.op is ReduceOp.Adasum:
            return index
        if spans_hosts and signature.kind is Kind.ALLREDUCE:
            can_share = sum(layout[0] for layout in LAYOUT.iter_unpack(signature.layouts)) < _ALONE_BETWEEN_HOSTS
        return (signature.kind, signature.root, bool(signature.devices)) if can_share else index

    return (list(group) for _, group in itertools.groupby(range(len(signatures)), route))


def travelling_tensors(payloads: Payloads) -> list[int] | None:
    """The tensors of an allreduce that some member wants reduced. None stands for all."""
    marks = {payload for payload in payloads if payload}
    if not marks or any(mark == b"\1" * len(mark) for mark in marks):
        return None
    return [index for index, column in enumerate(zip(*marks, strict=True)) if any(m & 1 for m in column)]
