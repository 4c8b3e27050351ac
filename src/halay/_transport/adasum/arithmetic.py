"""The arithmetic of Adasum, on a table with a row for each member and a column for each element of one share.

Nothing here uses BLAS, whose threads would take the cores of other ranks and decide the order of additions.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
# The columns that belong to one tensor.
Span: TypeAlias = tuple[int, int]

# A vector with a smaller squared norm has no direction, and is added as it is. The value is Horovod's.
_NO_DIRECTION = math.sqrt(sys.float_info.min)
# The float64 copies of this many elements stay in a core's cache.
_BLOCK = 1 << 15


def widen(bits: Array, dtype: str) -> Array:
    """From unsigned integers that hold values of `dtype`, to float32 or float64."""
    if dtype == "bfloat16":
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    return bits.view(dtype).astype(np.float32) if dtype == "float16" else bits.view(dtype)


def narrow(values: Array, dtype: str) -> Array:
    """The reverse of `widen`. It rounds to the nearest, and ties to even."""
    if dtype != "bfloat16":
        return values.astype(dtype, copy=False).view(f"u{np.dtype(dtype).itemsize}")
    bits = values.view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)


def scale(values: Array, factor: float) -> None:
    if factor != 1:
        np.multiply(values, factor, out=values, dtype=np.float64, casting="same_kind")


def average_rows(table: Array, groups: Sequence[Sequence[int]]) -> Array:
    means = np.empty((len(groups), table.shape[1]), table.dtype)
    for columns in _blocks((0, table.shape[1]), len(table)):
        for mean, rows in zip(means, groups, strict=True):
            mean[columns] = table[list(rows), columns].mean(0, np.float64)
    return means


def fold(table: Array, spans: Sequence[Span], complete: Callable[[Array], None]) -> Array:
    """Combine neighbouring rows, then neighbouring results, and so on. A row without a neighbour waits for one.

    `complete` gets the products of a level, indexed by span first, and adds those of the other shares in place.
    """
    while len(table) > 1:
        right = table[1::2]
        left = table[::2][: len(right)]
        products = np.zeros((len(spans), 3, len(right)))
        for span, found in zip(spans, products, strict=True):
            for columns in _blocks(span, len(right)):
                a, b = (side[:, columns].astype(np.float64, copy=False) for side in (left, right))
                found += [np.einsum("ij,ij->i", x, y) for x, y in ((a, b), (a, a), (b, b))]
        complete(products)
        dots, norms = products[:, :1], products[:, 1:]
        weights = np.where(norms >= _NO_DIRECTION, 1 - dots / norms / 2, 1)[..., np.newaxis]
        for span, (of_left, of_right) in zip(spans, weights, strict=True):
            for columns in _blocks(span, len(right)):
                # In float64, as the weight of a tiny vector beside a large one may exceed float32.
                total = left[:, columns] * of_left
                total += right[:, columns] * of_right
                left[:, columns] = total
        table = table[::2]
    row: Array = table[0]
    return row


def _blocks(span: Span, rows: int) -> Iterator[slice]:
    step = max(_BLOCK // rows, 1)
    return (slice(start, min(start + step, span[1])) for start in range(*span, step))
