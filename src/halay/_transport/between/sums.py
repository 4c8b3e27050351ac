"""The collectives that compute: inside each host first, so that a host sends each value once."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from halay._native import address_of, combine
from halay._request import LAYOUT, Label
from halay._transport.between.chunks import Chunk, Rule, cut, round_up, rule_for
from halay._transport.between.host import LEADER, Host, Phase, skip
from halay._transport.between.network import Buffer
from halay._transport.between.pipeline import Pipeline
from halay._transport.between.rounds import HostRounds, ticket_for
from halay._transport.between.wide import Widened, needing_width, substitute

# Up to these sizes, from one host and from all, data travels inside the round that agrees on it.
_IN_ROUND_BYTES, _IN_ROUND_TOTAL = 32 << 10, 256 << 10


class Sums:
    def __init__(self, host: Host, rounds: HostRounds, pipeline: Pipeline) -> None:
        self._host = host
        self._rounds = rounds
        self._pipeline = pipeline
        self._in_round_bytes = min(_IN_ROUND_BYTES, _IN_ROUND_TOTAL // len(host.sizes))

    def allreduce(
        self, layouts: bytes, sources: Sequence[Any], targets: Sequence[Any], digest: bytes = b"", label: Label = 0
    ) -> bool:
        if not (narrow := needing_width(layouts)):
            return self._allreduce(layouts, sources, targets, digest, label)
        each = [layouts[start : start + LAYOUT.size] for start in range(0, len(layouts), LAYOUT.size)]
        wide = {tensor: Widened(self._host, each[tensor], sources[tensor]) for tensor in narrow}
        places = {tensor: address_of(widened.values) for tensor, widened in wide.items()}
        layouts = b"".join(substitute(each, {tensor: widened.layout for tensor, widened in wide.items()}))
        if not self._allreduce(layouts, substitute(sources, places), substitute(targets, places), digest, label):
            return False
        for tensor, widened in wide.items():
            widened.store(targets[tensor])
        return True

    def reducescatter(self, layout: bytes, source: Sequence[Any], target: Sequence[Any], shares: Sequence[int]) -> bool:
        if needing_width(layout):
            widened = Widened(self._host, layout, source[0])
            place = address_of(widened.values)
            self._reducescatter(widened.layout, place, place, [share * widened.growth for share in shares])
            widened.store(target[0], shares[self._host.me])
        elif any(shares):
            self._reducescatter(layout, source[0], target[0], shares)
        return True

    def _allreduce(
        self, layouts: bytes, sources: Sequence[Any], targets: Sequence[Any], digest: bytes, label: Label
    ) -> bool:
        chunks = cut(layouts, self._pipeline.chunk_size, self._host.sizes)
        if len(chunks) == 1 and chunks[0].size <= self._in_round_bytes:
            return self._allreduce_in_round(chunks[0], sources, targets, digest, label)
        # The same request may also come with a payload, through `agree`. Those must not agree with this.
        if digest and self._rounds.agree(digest[::-1], label, b"") is None:
            return False
        channel = self._host.channel
        self._pipeline.run(
            chunks,
            lambda chunk, places: channel.allreduce(chunk.layouts, chunk.within(sources), places),
            self._start,
            targets,
        )
        return True

    def _allreduce_in_round(
        self, chunk: Chunk, sources: Sequence[Any], targets: Sequence[Any], digest: bytes, label: Label
    ) -> bool:
        host = self._host
        partial = bytearray(chunk.size)
        places = chunk.laid_out_at(address_of(partial) if host.is_leader else None)
        if digest:
            host.phase = Phase.OPENING
            if not host.channel.allreduce(chunk.layouts, chunk.within(sources), places, digest, label):
                return False
            host.phase = Phase.RUNNING
        else:
            host.channel.allreduce(chunk.layouts, chunk.within(sources), places)

        def conclude(partials: bytes) -> bytes:
            self._combine(chunk.rule, address_of(partials), chunk.size, address_of(partial))
            return bytes(partial)

        result = self._rounds.cross(ticket_for(b"data", digest, label), bytes(partial), b"".join, conclude)
        if result is None:
            return False
        host.channel.broadcast(chunk.layouts, chunk.laid_out_at(address_of(result)), chunk.within(targets), LEADER)
        return True

    def _start(self, chunk: Chunk, buffer: Buffer) -> Callable[[], object]:
        rule, network, wait = chunk.rule, self._pipeline.network, self._pipeline.wait
        if rule.summed_as and (summing := network.sum(buffer[: chunk.size].view(rule.summed_as))):

            def scale() -> None:
                wait(summing)
                if rule.outer_factor != 1 or rule.divisor != 1:
                    combine(rule.outer_layout(chunk.size), [address_of(buffer)], address_of(buffer), rule.divisor)

            return scale

        # The libraries lack some types and ops, and round others more often. So they only move these.
        hosts = len(self._host.sizes)
        part = round_up(chunk.size, hosts)
        whole = buffer[: part * hosts]
        reduce = self._start_own_part(rule, whole, [part] * hosts)
        return lambda: wait(network.allgather(reduce(), whole))

    def _start_own_part(self, rule: Rule, data: Buffer, parts: Sequence[int]) -> Callable[[], Buffer]:
        part = parts[self._host.number]
        received = np.empty(part * len(parts), np.uint8)
        scattering = self._pipeline.network.alltoall(data, parts, received, [part] * len(parts))
        return functools.partial(self._finish_own_part, rule, scattering, received, part)

    def _finish_own_part(self, rule: Rule, scattering: Callable[[float], bool], received: Buffer, part: int) -> Buffer:
        self._pipeline.wait(scattering)
        if part:
            self._combine(rule, address_of(received), part, address_of(received))
        return received[:part]

    def _combine(self, rule: Rule, first: int, size: int, target: int) -> None:
        """The hosts' results lie one after the other."""
        starts = range(first, first + size * len(self._host.sizes), size)
        weights = rule.weights or itertools.repeat(1)
        sources = [start for start, weight in zip(starts, weights, strict=False) for _ in range(weight)]
        combine(rule.outer_layout(size), sources, target, rule.divisor)

    def _reducescatter(self, layout: bytes, source: Any, target: Any, shares: Sequence[int]) -> None:
        host = self._host
        size, dtype, op, prescale, postscale = LAYOUT.unpack(layout)
        rule = rule_for(dtype, op, postscale, host.sizes)
        offsets = list(itertools.accumulate(shares, initial=0))
        by_host = [shares[member] for member in host.order]
        data = np.empty(size if host.is_leader else 0, np.uint8)
        first = address_of(data) if host.is_leader else None
        host.channel.allreduce(
            b"".join(LAYOUT.pack(share, dtype, rule.inner_op, prescale, rule.inner_factor) for share in by_host),
            [skip(source, offsets[member]) for member in host.order],
            [skip(first, offset) for offset in itertools.accumulate(by_host[:-1], initial=0)],
        )
        if host.is_leader:
            data = self._start_own_part(rule, data, host.totals(shares))()
        host.scatter(data, [shares[member] for member in host.members], target)
