"""A leader's waits for other hosts."""

import time
from collections.abc import Callable
from typing import NoReturn

from halay._transport.between.host import Host
from halay._transport.interface import OnWait

TICK_SECONDS = 0.1
# A connection that breaks is a symptom. The alarm that names the cause follows within moments.
_ALARM_SECONDS = 5.0
# A leader that runs would have said by now whom it waits for.
_SUSPICION_SECONDS = 1.0


class Waiter:
    def __init__(self, host: Host, on_wait: OnWait) -> None:
        self._host = host
        self._on_wait = on_wait

    def until(self, is_over: Callable[[float], object], neighbour: int | None = None) -> None:
        """`is_over` waits for at most the seconds that it is given."""
        began = time.monotonic()
        try:
            while not is_over(TICK_SECONDS):
                self._host.raise_any_fault()
                waited = time.monotonic() - began
                self._host.awaited_leader = neighbour if waited > _SUSPICION_SECONDS else None
                self._on_wait(waited)
        finally:
            self._host.awaited_leader = None

    def explain(self, error: Exception) -> NoReturn:
        deadline = time.monotonic() + _ALARM_SECONDS
        while time.monotonic() < deadline:
            self._host.raise_any_fault()
            time.sleep(0.005)
        raise error
