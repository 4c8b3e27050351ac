"""A wait for ranks that have yet to start: it warns now and then, and fails at the start time-out."""

import time

from halay._config import Settings
from halay._errors import HorovodInternalError, notice

# Signals that land on another thread reach Python's handlers only between waits.
TICK_SECONDS = 0.2


class StartWatch:
    def __init__(self, settings: Settings, purpose: str) -> None:
        self._patience = settings.start
        self._subject = f"{purpose}: rank {settings.placement.rank}"
        self._began = time.monotonic()
        self._next_warning = self._patience.warn_after

    def is_due(self) -> bool:
        return time.monotonic() - self._began >= min(self._next_warning, self._patience.fail_after)

    def pause(self, least: float, most: float) -> None:
        """Between two looks. It grows with the wait, so that many ranks don't swamp what they poll."""
        time.sleep(min(least + (time.monotonic() - self._began) / 10, most))

    def complain(self, missing: str, hint: str = "") -> None:
        """Once `is_due`: warn or raise. `missing` is as in "ranks 1, 2"."""
        waited = time.monotonic() - self._began
        text = f"{self._subject} has waited {waited:.0f} s for {missing} to call it too{hint}"
        if waited >= self._patience.fail_after:
            raise HorovodInternalError(f"{text}. Allow more time with --start-timeout (HOROVOD_START_TIMEOUT).")
        self._next_warning = waited + self._patience.warn_after
        notice(text)
