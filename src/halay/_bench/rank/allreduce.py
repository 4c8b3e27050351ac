"""Times a contestant's allreduce on one rank, and checks what it computes."""

import time
from collections.abc import Callable

import numpy as np

from halay._bench.rank.backends import Backend
from halay._bench.rank.lockstep import Meeting
from halay._bench.rank.patterns import PATTERN, Values, aligned_values, fill, verify

# NumPy has no bfloat16, so its bits travel as integers.
_STORAGE = {"float32": np.float32, "float16": np.float16, "bfloat16": np.int16}
_LARGEST_EXACT_SUM = 256  # in bfloat16


def time_allreduce(backend: Backend, meeting: Meeting, size: int, dtype: str, calls: int, batches: int) -> list[float]:
    """The seconds a call, for each batch of calls."""
    values = aligned_values(size, _STORAGE[dtype])
    values.fill(0)  # maps every page; and any other value, summed in place again and again, would overflow
    call = backend.bind_allreduce(values)

    def time_batch() -> float:
        started = time.perf_counter()
        for _ in range(calls):
            call()
        if not backend.exchanges:
            meeting.wait()  # or ranks that share a core would each time their own slice of it
        return (time.perf_counter() - started) / calls

    meeting.wait()
    time_batch()
    meeting.wait()
    seconds = [time_batch() for _ in range(batches)]
    if backend.exchanges:
        check_sum(call, values, backend.rank, backend.size)
    return seconds


def check_sum(call: Callable[[], object], values: Values, rank: int, size: int) -> None:
    if values.dtype == np.float32:
        own, total = PATTERN + rank, PATTERN * size + sum(range(size))
    else:
        adders = min(size, _LARGEST_EXACT_SUM)
        terms = [1 + (PATTERN + each) % (_LARGEST_EXACT_SUM // adders) for each in range(adders)]
        own, total = terms[rank] if rank < adders else PATTERN * 0, np.sum(terms, axis=0)
    fill(values, _stored_like(values, own))
    call()
    verify(values, _stored_like(values, total), f"a sum of {len(values)}")


def _stored_like(values: Values, floats: Values) -> Values:
    return (floats.view(np.int32) >> 16 if values.dtype == np.int16 else floats).astype(values.dtype)
