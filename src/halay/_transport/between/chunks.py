"""Cuts a list of tensors into the chunks that cross the network, and says how each is reduced. No I/O happens here."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from halay._request import LAYOUT, REDUCIBLE_DTYPES, ReduceOp
from halay._transport.between.host import skip

# The widest element. A cut at a multiple of it splits none.
ALIGNMENT = 16
_HALVES = ("float16", "bfloat16", "complex32")
_SUMMED_AS = {"float32": "f", "complex64": "f", "float64": "d", "complex128": "d"}


class Rule(NamedTuple):
    """How a reduction is divided into one inside each host, and one of the hosts' results."""

    dtype: int
    inner_op: int
    inner_factor: float
    outer_op: int
    outer_factor: float
    divisor: int
    # How often each host's result counts, if not once.
    weights: tuple[int, ...] = ()
    # NumPy's code for a type in which the network may do the adding.
    summed_as: str = ""

    def outer_layout(self, size: int) -> bytes:
        return LAYOUT.pack(size, self.dtype, self.outer_op, 1, self.outer_factor)


class Chunk(NamedTuple):
    rule: Rule
    size: int
    # The rest have an entry for each piece of a tensor.
    layouts: bytes
    tensors: tuple[int, ...]
    offsets: tuple[int, ...]
    positions: tuple[int, ...]

    def within(self, addresses: Sequence[Any]) -> list[Any]:
        return [skip(addresses[tensor], offset) for tensor, offset in zip(self.tensors, self.offsets, strict=True)]

    def laid_out_at(self, address: int | None) -> list[int | None]:
        return [None] * len(self.tensors) if address is None else [address + place for place in self.positions]


_MOVED = Rule(0, 0, 1, 0, 1, 1)


def rule_for(dtype: int, op: int, postscale: float, sizes: tuple[int, ...]) -> Rule:
    """`sizes` are the hosts' numbers of members."""
    name = REDUCIBLE_DTYPES[dtype]
    if op not in (ReduceOp.Sum, ReduceOp.Average):
        return Rule(dtype, op, 1, op, postscale, 1)
    # A host's result must fit in 16 bits wherever the final one does. So it is a mean, or is scaled down at once.
    if name in _HALVES and op == ReduceOp.Average:
        weights = tuple(size // math.gcd(*sizes) for size in sizes)
        return Rule(dtype, op, 1, ReduceOp.Sum, postscale, sum(weights), weights)
    if name in _HALVES and abs(postscale) < 1:
        rest, exponent = math.frexp(postscale)  # A power of two adds no rounding.
        return Rule(dtype, op, 2.0 ** (exponent - 1) if rest else 0, op, 2 * rest, 1)
    divisor = sum(sizes) if op == ReduceOp.Average else 1
    return Rule(dtype, ReduceOp.Sum, 1, ReduceOp.Sum, postscale, divisor, summed_as=_SUMMED_AS.get(name, ""))


@functools.lru_cache(256)
def cut(layouts: bytes, limit: int, sizes: tuple[int, ...] | None = None) -> list[Chunk]:
    """Chunks of at most `limit` bytes, each under one rule. Without `sizes` the data is only moved."""
    groups: dict[tuple[int, int, float], list[tuple[int, int, float]]] = {}
    for tensor, (size, dtype, op, prescale, postscale) in enumerate(LAYOUT.iter_unpack(layouts)):
        if size:
            groups.setdefault((dtype, op, postscale) if sizes else (0, 0, 1), []).append((tensor, size, prescale))
    return [
        chunk
        for key, tensors in groups.items()
        for chunk in _fill(rule_for(*key, sizes) if sizes else _MOVED, tensors, limit)
    ]


def round_up(size: int, parts: int) -> int:
    """The size of each of `parts` equal parts that cover `size` and split no element."""
    return -(-size // (parts * ALIGNMENT)) * ALIGNMENT


def _fill(rule: Rule, tensors: Sequence[tuple[int, int, float]], limit: int) -> Iterator[Chunk]:
    total = sum(size for _, size, _ in tensors)
    room = round_up(total, -(-total // limit))
    pieces: list[tuple[bytes, int, int, int]] = []
    position = 0
    for tensor, size, prescale in tensors:
        offset = 0
        while offset < size:
            length = min(size - offset, room - position)
            layout = LAYOUT.pack(length, rule.dtype, rule.inner_op, prescale, rule.inner_factor)
            pieces.append((layout, tensor, offset, position))
            offset, position, total = offset + length, position + length, total - length
            if position == room or not total:
                layouts, numbers, offsets, positions = zip(*pieces, strict=True)
                yield Chunk(rule, position, b"".join(layouts), numbers, offsets, positions)
                pieces, position = [], 0
