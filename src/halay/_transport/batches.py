"""Bounds how much is joined into one buffer."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")


def batches(items: Iterable[tuple[_Item, int]], limit: int) -> Iterator[list[_Item]]:
    """Runs of items whose sizes add up to at most `limit`. A larger item goes alone, and an empty one not at all."""
    batch: list[_Item] = []
    total = 0
    for item, size in items:
        if not size:
            continue
        if batch and total + size > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch
