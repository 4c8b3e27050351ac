"""Divides a step's gradients into buckets, which leave while the backward pass still runs.

Nothing is timed, so all ranks and all runs get the same buckets, and with them the same order of additions.
"""

from collections.abc import Hashable, Sequence

# The link idles until the first bucket is full, and the last one travels after the backward pass. More buckets shorten
# both waits, but each costs a round trip, and milliseconds where cores are busy.
_BUCKETS = 8
_LARGEST = 32 << 20
# With smaller ones, a model of 3 MiB trained more slowly over 1 Gbit/s than with none.
_SMALLEST = 4 << 20


def divide(sizes: Sequence[int], kinds: Sequence[Hashable], limit: int) -> list[list[int]]:
    """Takes gradients in the order in which they get ready, and gives the buckets, as indices, in that order too.

    A bucket holds one kind, and at most `limit` bytes unless it is a single gradient. With a limit of 0 there are none.
    The gradients that fill none before the last one is ready are in no bucket: they could leave no sooner than the call
    at the end of the backward pass, which carries them without a copy.
    """
    if not limit:
        return []
    wanted = min(max(sum(sizes) // _BUCKETS, _SMALLEST), _LARGEST, limit)
    buckets = []
    members: dict[Hashable, list[int]] = {}
    filled: dict[Hashable, int] = {}

    def close(kind: Hashable) -> None:
        buckets.append(members.pop(kind))
        del filled[kind]

    for index, (size, kind) in enumerate(zip(sizes[:-1], kinds[:-1], strict=True)):
        if kind in filled and filled[kind] + size > limit:
            close(kind)
        members.setdefault(kind, []).append(index)
        filled[kind] = filled.get(kind, 0) + size
        if filled[kind] >= wanted:
            close(kind)
    return buckets
