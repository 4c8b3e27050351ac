"""Known values for a contestant to work on, and the check of every element that it gives back."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halay._bench.rank import WrongResult

# The values repeat with a prime period, so that a chunk put in the wrong place shows.
PERIOD = 8191
# Small whole numbers add up exactly, in whatever order a contestant takes them.
PATTERN = np.arange(1, PERIOD + 1, dtype=np.float32)
_CACHE_LINE = 64
_PERIODS_AT_ONCE = 16  # so that a comparison takes no memory to speak of

Values = NDArray[Any]


def aligned_values(size: int, dtype: Any = np.float32) -> Values:
    """All contestants get memory from one allocator, since page size and alignment change their speed."""
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    values: Values = memory[start : start + size].view(dtype)
    return values


def fill(values: Values, period: Values) -> None:
    for _, piece, repeated in _pieces(values, period):
        piece[:] = repeated


def verify(values: Values, period: Values, what: str) -> None:
    bits = f"u{values.itemsize}"  # NumPy compares 16-bit floats one at a time
    for start, piece, expected in _pieces(values, period):
        if (differs := piece.view(bits) != expected.view(bits)).any():
            index = int(differs.argmax())
            raise WrongResult(f"element {start + index} of {what} is {piece[index]}, not {expected[index]}")


def _pieces(values: Values, period: Values) -> Iterator[tuple[int, Values, Values]]:
    repeated = np.tile(period, _PERIODS_AT_ONCE)
    for start in range(0, len(values), len(repeated)):
        piece = values[start : start + len(repeated)]
        yield start, piece, repeated[: len(piece)]
