"""Keeps the network busy: while one chunk crosses it, the host prepares the next and hands out the last."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from halay._errors import HorovodInternalError
from halay._native import address_of
from halay._transport.between.chunks import ALIGNMENT, Chunk
from halay._transport.between.host import LEADER, Host
from halay._transport.between.network import Buffer, Network, NetworkError, Pending
from halay._transport.between.waits import Waiter

_DEPTH = 3
# Chunks grow with the job, so that each host's part of one is still worth a message.
_LEAST_CHUNK, _CHUNK_PER_HOST, _MOST_CHUNK = 2 << 20, 512 << 10, 32 << 20


class Pipeline:
    """Every member of the host runs it. Only the leader has a network and buffers."""

    network: Network

    def __init__(self, host: Host, waiter: Waiter) -> None:
        self._host = host
        self._waiter = waiter
        self.chunk_size = min(max(_LEAST_CHUNK, _CHUNK_PER_HOST * len(host.sizes)), _MOST_CHUNK)

    @cached_property
    def buffers(self) -> list[Buffer]:
        padding = ALIGNMENT * len(self._host.sizes)
        return [np.zeros(self.chunk_size + padding, np.uint8) for _ in range(_DEPTH)]

    def run(
        self,
        chunks: Sequence[Chunk],
        collect: Callable[[Chunk, list[int | None]], object],
        start: Callable[[Chunk, Buffer], Callable[[], object]],
        targets: Sequence[Any],
    ) -> None:
        """`collect` brings a chunk to the leader. `start` sends it off there, and returns what completes that."""
        host = self._host
        buffers = self.buffers if host.is_leader else []
        under_way: deque[tuple[Chunk, list[int | None], Callable[[], object]]] = deque()
        for number, chunk in enumerate(chunks):
            buffer = buffers[number % _DEPTH] if host.is_leader else None
            places = chunk.laid_out_at(None if buffer is None else address_of(buffer))
            collect(chunk, places)
            under_way.append((chunk, places, (lambda: None) if buffer is None else start(chunk, buffer)))
            while len(under_way) == _DEPTH or (under_way and number == len(chunks) - 1):
                oldest, places, complete = under_way.popleft()
                complete()
                host.channel.broadcast(oldest.layouts, places, oldest.within(targets), LEADER)

    def release(self) -> None:
        """Python would free the buffers only in its next full collection, which may be many sessions away."""
        vars(self).pop("buffers", None)

    def wait(self, pending: Pending) -> None:
        try:
            self._waiter.until(pending)
        except NetworkError as error:
            self._waiter.explain(HorovodInternalError(str(error)))
