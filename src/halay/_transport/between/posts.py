"""The members' posts as they travel between hosts. Equal posts travel once, with the runs of members that made them.

Members are counted host after host, so a subtree of the leaders' tree holds one run.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence

# A post's length and its number of runs. The runs follow, each as a start and an end, and then the post.
_ENTRY = struct.Struct("<QI")

_Entry = tuple[bytes, Sequence[int]]


def encode(posts: Sequence[bytes], first: int) -> bytes:
    return _pack((post, (place, place + 1)) for place, post in enumerate(posts, first))


def merge(tables: Sequence[bytes]) -> bytes:
    return _pack(entry for table in tables for entry in _unpack(table))


def decode(table: bytes, order: Sequence[int]) -> list[bytes]:
    """Every member's post. `order` lists the members host after host."""
    entries = list(_unpack(table))
    posts = [entries[0][0]] * len(order)
    for post, bounds in entries[1:]:
        for start, end in zip(bounds[::2], bounds[1::2], strict=True):
            for member in order[start:end]:
                posts[member] = post
    return posts


def _pack(entries: Iterable[_Entry]) -> bytes:
    runs: dict[bytes, list[int]] = {}
    for post, bounds in entries:
        known = runs.setdefault(post, [])
        if known and known[-1] == bounds[0]:
            known[-1:] = bounds[1:]
        else:
            known += bounds
    return b"".join(
        _ENTRY.pack(len(post), len(bounds) // 2) + struct.pack(f"<{len(bounds)}I", *bounds) + post
        for post, bounds in runs.items()
    )


def _unpack(table: bytes) -> Iterator[_Entry]:
    position = 0
    while position < len(table):
        length, runs = _ENTRY.unpack_from(table, position)
        bounds = struct.unpack_from(f"<{2 * runs}I", table, position + _ENTRY.size)
        position += _ENTRY.size + 8 * runs + length
        yield table[position - length : position], bounds
