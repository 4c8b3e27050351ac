"""How this process is ending, which Python does not tell an exit handler.

A rank that ends well must sign off with MPI, which waits for all the others. One that fails must not, so that mpirun
ends the job.
"""

import builtins
import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from halay._errors import HorovodInternalError, MismatchError

_GIVE_WAY_SECONDS = 2.0

_status = 0


class _NotedExit(SystemExit):
    """The script may catch an exit. It is final once the interpreter itself reads the code."""

    def __getattribute__(self, name: str) -> Any:
        global _status
        value = super().__getattribute__(name)
        if name == "code" and sys._getframe().f_back is None:
            _status = value & 0xFF if isinstance(value, int) else int(value is not None)
        return value


@functools.cache
def watch() -> None:
    for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        if hasattr(module, name):
            setattr(module, name, _noting(getattr(module, name)))


def status() -> int:
    """For exit handlers. A `raise SystemExit(1)` goes unseen, and counts as 0."""
    return _status or int(hasattr(sys, "last_value"))


def prepare_to_abort() -> None:
    """mpirun reports the first failure that it sees, so a rank that failed because of another gives way."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    error = getattr(sys, "last_value", None)
    if isinstance(error, HorovodInternalError) and not isinstance(error, MismatchError):
        time.sleep(_GIVE_WAY_SECONDS)


def _noting(leave: Callable[..., object]) -> Callable[..., None]:
    @functools.wraps(leave)
    def wrapper(*arguments: object, **keywords: object) -> None:
        try:
            leave(*arguments, **keywords)
        except SystemExit as error:
            if not error.code or threading.current_thread() is not threading.main_thread():
                raise
            raise _NotedExit(error.code) from None

    return wrapper
