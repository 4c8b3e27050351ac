"""Checks that every member of an alltoall expects what the others send, with a payload of constant size.

Each adds a hash for every count that it sends, and subtracts one for every count that it expects. If they all fit,
the members' sums cancel.
"""

import functools
import hashlib

from halay._request import Payloads, pack_counts, unpack_counts

_MODULUS = 1 << 62


@functools.lru_cache(256)
def payload(me: int, sent: tuple[int, ...], expected: tuple[int, ...]) -> bytes:
    given = sum(_hash(me, other, count) for other, count in enumerate(sent))
    taken = sum(_hash(other, me, count) for other, count in enumerate(expected))
    return pack_counts([max(sent), (given - taken) % _MODULUS])


def read(payloads: Payloads) -> tuple[int, bool]:
    """The most that any member sends to another, and whether all counts fit."""
    most, sums = zip(*map(unpack_counts, payloads), strict=True)
    return max(most), sum(sums) % _MODULUS == 0


def _hash(sender: int, receiver: int, count: int) -> int:
    return int.from_bytes(hashlib.blake2b(pack_counts([sender, receiver, count]), digest_size=8).digest())
