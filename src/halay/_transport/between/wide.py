"""Sums of integers that are then scaled or averaged. A host's share may not fit the type, so they travel wider."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from halay._native import address_of
from halay._request import LAYOUT, REDUCIBLE_DTYPES, ReduceOp
from halay._transport.between.host import Host
from halay._transport.between.network import Buffer

_INT64 = REDUCIBLE_DTYPES.index("int64")
_LOW_HALF = 0xFFFFFFFF


@functools.lru_cache(256)
def needing_width(layouts: bytes) -> list[int]:
    return [
        tensor
        for tensor, (size, dtype, op, _, postscale) in enumerate(LAYOUT.iter_unpack(layouts))
        if size
        and "int" in REDUCIBLE_DTYPES[dtype]
        and (op == ReduceOp.Average or (op == ReduceOp.Sum and postscale != 1))
    ]


class Widened:
    """One tensor as a plain sum of int64. An element of 64 bits becomes two, for its high and its low half."""

    def __init__(self, host: Host, layout: bytes, source: Any) -> None:
        size, code, op, prescale, self._factor = LAYOUT.unpack(layout)
        self._host = host
        self._dtype = np.dtype(REDUCIBLE_DTYPES[code])
        self._divisor = len(host.order) if op == ReduceOp.Average else 1
        narrow = np.empty(size // self._dtype.itemsize, self._dtype)
        host.alone.allreduce(LAYOUT.pack(size, code, ReduceOp.Sum, prescale, 1), [source], [address_of(narrow)])
        columns = [narrow >> 32, narrow & _LOW_HALF] if self._dtype.itemsize == 8 else [narrow]
        self.values = np.stack(columns, axis=1).astype(np.int64)
        self.growth = self.values.nbytes // size
        self.layout = LAYOUT.pack(self.values.nbytes, _INT64, ReduceOp.Sum, 1, 1)

    def store(self, target: Any, size: int | None = None) -> None:
        """Once `values`, or the part of them that stands for `size` bytes, holds the sum."""
        sums = self.values if size is None else self.values[: size // self._dtype.itemsize]
        result = narrow_again(sums, self._dtype, self._factor, self._divisor)
        self._host.copy([result.nbytes], [address_of(result)], [target])


def narrow_again(sums: Buffer, dtype: "np.dtype[Any]", factor: float, divisor: int) -> Buffer:
    """As the native kernels do it: rounded toward zero, and held within the type."""
    high = (sums[:, 0] if sums.shape[1] == 2 else 0) + (sums[:, -1] >> 32)
    low = sums[:, -1] & _LOW_HALF
    if factor == 1:
        upper, carry = np.divmod(high, divisor)
        lower, rest = np.divmod(carry << 32 | low, divisor)
        quotient: Buffer = (upper << 32) + lower + ((high < 0) & (rest != 0))
        return quotient.astype(dtype)
    limits = np.iinfo(dtype)
    with np.errstate(all="ignore"):
        scaled = (high * 2.0**32 + low) * factor / divisor
        result: Buffer = np.where(scaled > limits.min, scaled, limits.min).astype(dtype)
    result[scaled >= limits.max] = limits.max
    return result


def substitute(items: Sequence[Any], replacements: dict[int, Any]) -> list[Any]:
    return [replacements.get(index, item) for index, item in enumerate(items)]
