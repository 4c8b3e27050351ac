"""A leader's waits for other hosts."""

import time
from collections.abc import Callable
from typing import NoReturn

from halay._transport.between.host import Host
from halay._transport.interface import OnWait

TICK_SECONDS = 0.1
_LOOK_SECONDS = 0.02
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
        began, next_tick = time.monotonic(), TICK_SECONDS
        try:
            while not is_over(_LOOK_SECONDS):
                self._host.raise_any_fault()
                if (waited := time.monotonic() - began) >= next_tick:
                    next_tick = waited + TICK_SECONDS
                    self._host.awaited_leader = neighbour if waited > _SUSPICION_SECONDS else None
                    self._on_wait(waited)
        finally:
            self._host.awaited_leader = None

    def explain(self, error: Exception) -> NoReturn:
        self.await_fault(_ALARM_SECONDS)
        raise error

    def await_fault(self, seconds: float) -> None:
        self._host.is_broken = True
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._host.raise_any_fault()
            time.sleep(0.005)
