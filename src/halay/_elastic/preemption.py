"""Takes SIGTERM as a notice to leave at the next commit."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

_is_noticed = False
# The handlers that ours has replaced, outermost first.
_replaced: list[Any] = []


def is_noticed() -> bool:
    return _is_noticed


@contextlib.contextmanager
def heeding() -> Iterator[None]:
    """Only the main thread can handle signals. Elsewhere SIGTERM keeps its meaning."""
    previous = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread() or previous is None or _replaced:
        yield
        return
    _replaced.append(previous)
    signal.signal(signal.SIGTERM, _note)
    try:
        yield
    finally:
        _give_back()


def _note(number: int, frame: FrameType | None) -> None:
    global _is_noticed
    _is_noticed = True
    for handler in filter(callable, _replaced):
        handler(number, frame)


def _give_back() -> None:
    if _replaced and signal.getsignal(signal.SIGTERM) is _note:  # Otherwise the script has put in its own since.
        signal.signal(signal.SIGTERM, _replaced[0])
    _replaced.clear()


os.register_at_fork(after_in_child=_give_back)  # A pool ends its workers with SIGTERM.
