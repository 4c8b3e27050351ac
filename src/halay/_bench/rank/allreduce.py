"""Times a contestant's allreduce on one rank, and checks what it computes."""

import time
from collections.abc import Callable

import numpy as np

from halay._bench.rank import WrongResult
from halay._bench.rank.backends import Backend, Values
from halay._bench.rank.lockstep import Lockstep

_CACHE_LINE = 64
# The check's values repeat with a prime period, so that a chunk put in the wrong place shows.
_PERIOD = 8191


def time_allreduce(backend: Backend, lockstep: Lockstep, size: int, calls: int, batches: int) -> list[float]:
    """The seconds a call, for each batch of calls."""
    values = _aligned_values(size)
    values.fill(0)  # maps every page; and any other value, summed in place again and again, would overflow
    call = backend.bind_allreduce(values)

    def time_batch() -> float:
        started = time.perf_counter()
        for _ in range(calls):
            call()
        if not backend.exchanges:
            lockstep.wait()  # or ranks that share a core would each time their own slice of it
        return (time.perf_counter() - started) / calls

    lockstep.wait()
    time_batch()
    lockstep.wait()
    seconds = [time_batch() for _ in range(batches)]
    if backend.exchanges:
        check_sum(call, values, backend.rank, backend.size)
    return seconds


def check_sum(call: Callable[[], object], values: Values, rank: int, size: int) -> None:
    # Small whole numbers add up exactly, in whatever order a contestant takes them.
    pattern = np.arange(1, _PERIOD + 1, dtype=np.float32)
    pieces = {start: values[start : start + _PERIOD] for start in range(0, len(values), _PERIOD)}
    for piece in pieces.values():
        np.add(pattern[: len(piece)], rank, out=piece)
    call()
    expected = pattern * size + sum(range(size))
    for start, piece in pieces.items():
        if len(wrong := np.flatnonzero(piece != expected[: len(piece)])):
            raise WrongResult(
                f"element {start + wrong[0]} of a sum of {len(values)} is {piece[wrong[0]]}, not {expected[wrong[0]]}"
            )


def _aligned_values(size: int) -> Values:
    """All contestants get memory from one allocator, since page size and alignment change their speed."""
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(np.float32)
