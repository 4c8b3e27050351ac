"""The collectives that only move bytes. All that enters or leaves a host goes through its leader."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from halay._native import address_of
from halay._request import pack_counts, unpack_counts
from halay._transport.between.chunks import Chunk, cut
from halay._transport.between.host import LEADER, Host, plain_layouts, skip
from halay._transport.between.network import Buffer
from halay._transport.between.pipeline import Pipeline

_MOST_BYTES = 1 << 30
# Padding the hosts' parts to one size may waste this share of the traffic, or any share of a few bytes.
_PADDING_SHARE, _PADDING_BYTES = 0.25, 64 << 10


class Moves:
    def __init__(self, host: Host, pipeline: Pipeline) -> None:
        self._host = host
        self._pipeline = pipeline

    def broadcast(self, layouts: bytes, sources: Sequence[Any], targets: Sequence[Any], root: int) -> bool:
        host, pipeline = self._host, self._pipeline
        root_host = next(number for number, members in enumerate(host.members_by_host) if root in members)

        def collect(chunk: Chunk, places: list[int | None]) -> None:
            if root_host == host.number:
                host.channel.broadcast(chunk.layouts, chunk.within(sources), places, host.members.index(root))

        def start(chunk: Chunk, buffer: Buffer) -> functools.partial[None]:
            return functools.partial(pipeline.wait, pipeline.network.broadcast(buffer[: chunk.size], root_host))

        pipeline.run(cut(layouts, pipeline.chunk_size), collect, start, targets)
        return True

    def allgather(self, source: Any, target: Any, shares: Sequence[int]) -> bool:
        host = self._host
        totals = host.totals(shares)
        padded = max(totals) * len(totals)
        if not padded:
            return True
        is_padded = padded <= min(sum(totals) * (1 + _PADDING_SHARE) + _PADDING_BYTES, _MOST_BYTES)
        starts = _starts([max(totals)] * len(totals) if is_padded else totals)
        data = np.zeros(starts[-1] if host.is_leader else 0, np.uint8)
        own = data[starts[host.number] : starts[host.number + 1]]
        host.gather(source, [shares[member] for member in host.members], own)
        if host.is_leader:
            self._gather_hosts(data, own, starts, is_padded)

        places: list[int] = []
        for start, members in zip(starts, host.members_by_host, strict=False):
            places += _starts((shares[member] for member in members), address_of(data) + start)[:-1]
        offsets = _starts(shares)
        host.channel.broadcast(
            plain_layouts([shares[member] for member in host.order]),
            places,
            [skip(target, offsets[member]) for member in host.order],
            LEADER,
        )
        return True

    def alltoall(self, source: Any, sent: Sequence[int], target: Any, received: Sequence[int], longest: int) -> bool:
        host = self._host
        if not longest:
            return True
        tables = host.channel.exchange(pack_counts([sum(sent), sum(received), *sent, *received]))
        outgoing, incoming = zip(*(unpack_counts(table[:16]) for table in tables), strict=True)
        data = np.empty(sum(outgoing) if host.is_leader else 0, np.uint8)
        host.gather(source, outgoing, data)
        if host.is_leader:
            counts = np.frombuffer(b"".join(table[16:] for table in tables), "<i8").reshape(len(tables), 2, -1)
            data = self._swap_with_hosts(data, counts[:, 0], counts[:, 1])
        host.scatter(data, incoming, target)
        return True

    def _gather_hosts(self, data: Buffer, own: Buffer, starts: Sequence[int], is_padded: bool) -> None:
        network = self._pipeline.network
        if is_padded:
            self._pipeline.wait(network.allgather(own.copy(), data))
            return
        broadcasts = [
            network.broadcast(data[offset : min(offset + _MOST_BYTES, end)], root)
            for root, (start, end) in enumerate(itertools.pairwise(starts))
            for offset in range(start, end, _MOST_BYTES)
        ]
        for pending in broadcasts:
            self._pipeline.wait(pending)

    def _swap_with_hosts(self, data: Buffer, sent: Buffer, received: Buffer) -> Buffer:
        """The tables have a row for each member of this host. Between two hosts, blocks go by receiver, then sender."""
        host = self._host
        blocks = np.arange(sent.size).reshape(sent.shape)
        outgoing = self._rearrange(data, sent.ravel(), blocks[:, host.order].T.ravel())
        incoming = np.empty(received.sum(), np.uint8)
        to_hosts, from_hosts = host.totals(sent.sum(0).tolist()), host.totals(received.sum(0).tolist())
        self._pipeline.wait(self._pipeline.network.alltoall(outgoing, to_hosts, incoming, from_hosts))
        arrival = np.concatenate([blocks[:, list(members)].ravel() for members in host.members_by_host])
        return self._rearrange(incoming, received.ravel()[arrival], np.argsort(arrival))

    def _rearrange(self, data: Buffer, sizes: Buffer, order: Buffer) -> Buffer:
        """`data` is blocks of these sizes. The result has block `order[0]` first, and so on."""
        order = order[sizes[order] > 0]
        if np.all(order[1:] > order[:-1]):
            return data
        result, moved = np.empty_like(data), sizes[order]
        sources = address_of(data) + (np.cumsum(sizes) - sizes)[order]
        targets = address_of(result) + np.cumsum(moved) - moved
        self._host.copy(moved.tolist(), sources.tolist(), targets.tolist())
        return result


def _starts(sizes: Iterable[int], first: int = 0) -> list[int]:
    return list(itertools.accumulate(sizes, initial=first))
