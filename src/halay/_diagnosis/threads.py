"""Threads that run in every job, and that its script should not notice."""

import _thread
import signal
import threading
from collections.abc import Callable


def start_unseen(work: Callable[[], object]) -> threading.Event:
    """The event is set once `work` has ended.

    The thread takes no signal. Nor is it in `threading.enumerate()`, as a script may wait for all that are.
    """
    has_ended = threading.Event()

    def run() -> None:
        try:
            work()
        finally:
            has_ended.set()

    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        _thread.start_new_thread(run, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return has_ended
