"""Calls the `on_done` of finished deliveries.

A callback may wait for a message, which the courier's thread would have to move. So that one hands them to another.
"""

import queue
import threading
import traceback
from collections import deque
from collections.abc import Callable

from halay._config import THREAD_NAME
from halay._engine.messages.delivery import Delivery
from halay._errors import notice


class Callbacks:
    def __init__(self, due: deque[Delivery], report_loss: Callable[[int | None], None]) -> None:
        self._due = due
        self._report_loss = report_loss
        self._thread: threading.Thread | None = None
        self._orders: queue.SimpleQueue[bool] = queue.SimpleQueue()  # False ends the thread.

    def run(self) -> None:
        while self._due:
            try:
                delivery = self._due.popleft()
            except IndexError:  # Another thread was quicker.
                return
            on_done, delivery.on_done = delivery.on_done, None
            assert on_done is not None
            try:
                if delivery.culprit is not None:  # Nobody may ever wait for it.
                    self._report_loss(delivery.culprit)
                on_done(delivery)
            except Exception:  # This thread's own call has nothing to do with it.
                notice(f"the callback of {delivery} failed:\n{traceback.format_exc()}")

    def run_elsewhere(self) -> None:
        """For the courier's thread."""
        if self._due:
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True)
                thread.start()
                self._thread = thread
            self._orders.put(True)

    def stop(self) -> None:
        self._orders.put(False)

    def join(self, seconds: float) -> None:
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(seconds)

    def _serve(self) -> None:
        while self._orders.get():
            self.run()
