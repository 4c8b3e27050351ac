"""Bounds how much is joined into one buffer."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from halay._request import Layout, unpack_layouts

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


def batches_by_layout(
    layouts: bytes, sources: Sequence[_Item], targets: Sequence[_Item], limit: int
) -> Iterator[tuple[Layout, list[tuple[_Item, _Item, int]]]]:
    """`batches` of tensors that are reduced alike. Each tensor is a source, a target and a size."""
    alike: dict[Layout, list[tuple[_Item, _Item, int]]] = {}
    for (size, layout), source, target in zip(unpack_layouts(layouts), sources, targets, strict=True):
        alike.setdefault(layout, []).append((source, target, size))
    for layout, tensors in alike.items():
        for batch in batches(((tensor, tensor[2]) for tensor in tensors), limit):
            yield layout, batch
