"""The CPU time of this process's threads, told apart by name."""

import contextlib
import threading
import time
from pathlib import Path


def cpu_seconds_of_other_threads(except_named: str) -> float:
    """That of the live threads, except the caller and those of that name."""
    seconds = 0.0
    for task in Path("/proc/self/task").iterdir():
        thread = int(task.name)
        with contextlib.suppress(OSError):  # it has just ended
            if thread != threading.get_native_id() and (task / "comm").read_text().strip() != except_named:
                seconds += time.clock_gettime(~thread << 3 | 6)  # Linux's number for a thread's CPU clock
    return seconds
