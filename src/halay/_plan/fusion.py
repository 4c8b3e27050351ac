"""Which tensors travel, and which travel together."""

import itertools
from collections.abc import Iterator, Sequence

from halay._request import Kind, Payloads, Signature


def fuse(signatures: Sequence[Signature]) -> Iterator[list[int]]:
    """Groups of neighbours that one transport call can carry, as indices. Order is kept."""

    def route(index: int) -> object:
        signature = signatures[index]
        can_share = signature.kind in (Kind.ALLREDUCE, Kind.BROADCAST)
        return (signature.kind, signature.root, bool(signature.devices)) if can_share else index

    return (list(group) for _, group in itertools.groupby(range(len(signatures)), route))


def travelling_tensors(payloads: Payloads) -> list[int] | None:
    """The tensors of an allreduce that some member wants reduced. None stands for all."""
    marks = {payload for payload in payloads if payload}
    if not marks or any(mark == b"\1" * len(mark) for mark in marks):
        return None
    return [index for index, column in enumerate(zip(*marks, strict=True)) if any(m & 1 for m in column)]
