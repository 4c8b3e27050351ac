"""Divides a step's gradients into buckets."""

from collections.abc import Hashable, Sequence

# More buckets leave less to send after backward(), but each costs a round trip, and milliseconds where cores are busy.
_BUCKETS = 8
_SMALLEST = 4 << 20
_LARGEST = 32 << 20


def divide(sizes: Sequence[int], kinds: Sequence[Hashable]) -> list[list[int]]:
    """Takes gradients in the order in which they get ready, and gives the buckets, as indices, in that order too.

    A bucket holds one kind. The gradients that fill none before the last one is ready are in no bucket: they could
    leave no sooner than the call at the end of backward(), which carries them without a copy.
    """
    wanted = min(max(sum(sizes) // _BUCKETS, _SMALLEST), _LARGEST)
    buckets = []
    members: dict[Hashable, list[int]] = {}
    filled: dict[Hashable, int] = {}
    for index, (size, kind) in enumerate(zip(sizes[:-1], kinds[:-1], strict=True)):
        members.setdefault(kind, []).append(index)
        filled[kind] = filled.get(kind, 0) + size
        if filled[kind] >= wanted:
            buckets.append(members.pop(kind))
            del filled[kind]
    return buckets
