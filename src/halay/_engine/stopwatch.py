"""How long the script's threads have been blocked in the calls of one process set, and in which."""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from halay import _native
from halay._transport.interface import Transport

_Result = TypeVar("_Result")


class Stopwatch:
    def __init__(self, transport: Transport) -> None:
        # Within a host, two looks at the clock from Python would slow the direct path. So the core times that.
        self._channel = transport if isinstance(transport, _native.Channel) else None
        self.times_direct_calls = self._channel is None
        self._blocked: dict[int, tuple[float, object]] = {}  # By thread.
        self._total = 0.0

    def time(self, operation: object, call: Callable[..., _Result], *arguments: Any) -> _Result:
        thread, began = threading.get_ident(), time.monotonic()
        try:
            self._blocked[thread] = (began, operation)
            return call(*arguments)
        finally:
            self._blocked.pop(thread, None)
            self._total += time.monotonic() - began

    def awaited(self) -> list[object]:
        return [operation for _, operation in list(self._blocked.values())]

    def seconds(self) -> float:
        ongoing = sum(time.monotonic() - began for began, _ in list(self._blocked.values()))
        return self._total + ongoing + (self._channel.waited() if self._channel else 0.0)
