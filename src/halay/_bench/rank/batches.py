"""Times a call in batches, before each of which the ranks meet."""

import time
from collections.abc import Callable

from halay._bench.rank.lockstep import Meeting


def time_batches(run: Callable[[], object], meeting: Meeting, calls: int, batches: int) -> list[float]:
    """The seconds a call, for each batch of calls."""
    seconds = []
    for _ in range(batches):
        meeting.wait()  # or a rank that only sends could run ahead, and its peers find their data waiting
        started = time.perf_counter()
        for _ in range(calls):
            run()
        seconds.append((time.perf_counter() - started) / calls)
    return seconds
