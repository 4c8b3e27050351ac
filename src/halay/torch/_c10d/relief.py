"""Keeps a group going while a future's callback blocks.

A callback runs on the thread that has ended its call, which may be the only one that would end the group's other calls.
If it waits for one of their futures, it does so inside torch, where no time-out or lost peer reaches it. To give every
callback a thread would slow each of DDP's buckets. So a watcher looks for one that lasts, and only then starts threads.
"""

import contextlib
import queue
import threading
from collections.abc import Callable

from halay._config import THREAD_NAME

_TICK_SECONDS = 0.1


class Relief:
    def __init__(self) -> None:
        # For each call under way, a function that blocks until it has ended.
        self.drives: dict[object, Callable[[], object]] = {}
        # The thread of each run of callbacks that has not returned.
        self._callbacks: dict[object, int] = {}
        self._watcher: threading.Thread | None = None
        self._starting = threading.Lock()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_closed = False

    def watch(self, run_callbacks: Callable[[], object]) -> None:
        """Call it, on this thread."""
        token = object()
        try:
            self._callbacks[token] = threading.get_ident()
            if self._watcher is None:
                with self._starting:
                    self._watcher = self._watcher or _start(self._look_out)
            run_callbacks()
        finally:
            self._callbacks.pop(token, None)

    def close(self) -> None:
        self._is_closed = True
        self._bell.put(None)
        if self._watcher is not None and not self._callbacks:
            self._watcher.join(2 * _TICK_SECONDS)

    def _look_out(self) -> None:
        earlier: dict[object, int] = {}
        stand_ins: dict[object, threading.Thread] = {}
        while self._callbacks or not self._is_closed:
            with contextlib.suppress(queue.Empty):
                self._bell.get(timeout=_TICK_SECONDS)
            running = self._callbacks.copy()
            blocked = {thread for token, thread in running.items() if token in earlier}
            earlier, stand_ins = running, self._relieve(stand_ins, blocked) if blocked else {}

    def _relieve(self, before: dict[object, threading.Thread], blocked: set[int]) -> dict[object, threading.Thread]:
        """Every call gets a thread. That may run into a callback too, and is then replaced."""
        usable = {call: thread for call, thread in before.items() if thread.ident not in blocked}
        return {call: usable.get(call) or _start(_drive, drive) for call, drive in self.drives.copy().items()}


def _start(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name=THREAD_NAME, daemon=True)
    thread.start()
    return thread


def _drive(drive: Callable[[], object]) -> None:
    with contextlib.suppress(Exception):  # The call's work has it.
        drive()
