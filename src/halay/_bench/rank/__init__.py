"""What runs inside the ranks of a contestant.

Real Horovod's ranks run it too, on Python 3.9 and with nothing else of Halay. So what they import keeps to that.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

ANSWER_MARK = "halay-bench answers: "
SECRET_VARIABLE = "HALAY_BENCH_SECRET"


@contextlib.contextmanager
def socket_in(folder: Path) -> Iterator[str]:
    """The address of a job's socket. A file is seen from every network namespace, but its path may be too long."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)


class WrongResult(Exception):
    """A contestant computed something other than what was asked."""


class Unsupported(Exception):
    """A contestant can't train in the way that was asked, which is no failure."""
