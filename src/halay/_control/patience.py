"""A wait for ranks that have yet to start: it warns now and then, and fails at the start time-out."""

import contextlib
import threading
import time
from collections.abc import Iterator

from halay._config import THREAD_NAME, Settings
from halay._diagnosis.consult import consult_in_meeting
from halay._diagnosis.presence import presence
from halay._errors import HorovodInternalError, notice

# Signals that land on another thread reach Python's handlers only between waits.
TICK_SECONDS = 0.2
_ADVICE = "Allow more time with --start-timeout (HOROVOD_START_TIMEOUT)."


class StartWatch:
    def __init__(self, settings: Settings, purpose: str, advice: str = _ADVICE) -> None:
        self._patience = settings.start
        self._advice = advice
        self._subject = f"{purpose}: rank {settings.placement.rank}"
        self._began = time.monotonic()
        self._next_warning = self._patience.warn_after

    def is_due(self) -> bool:
        waited = time.monotonic() - self._began
        if self._patience.is_warning_near(waited):
            presence.mark_meeting_overdue()
        return waited >= min(self._next_warning, self._patience.fail_after)

    def pause(self, least: float, most: float) -> None:
        """Between two looks. It grows with the wait, so that many ranks don't swamp what they poll."""
        time.sleep(min(least + (time.monotonic() - self._began) / 10, most))

    def complain(self, missing: str, hint: str = "") -> None:
        """Once `is_due`: warn or raise. `missing` is as in "ranks 1, 2"."""
        waited = time.monotonic() - self._began
        text = f"{self._subject} has waited {waited:.0f} s for {missing} to call it too{hint}"
        diagnosis = consult_in_meeting()
        if waited >= self._patience.fail_after:
            raise HorovodInternalError(f"{text}. {self._advice}{diagnosis.details}")
        self._next_warning = waited + self._patience.warn_after
        if diagnosis.is_speaker:
            notice(text + diagnosis.details)


@contextlib.contextmanager
def warning_while_hosts_connect(settings: Settings, purpose: str, rank: int) -> Iterator[None]:
    """Those waits are inside libraries, or in an import, so it takes a thread to warn of them."""
    interval, began, done = settings.stall.warn_after, time.monotonic(), threading.Event()

    def keep_watch() -> None:
        while not done.wait(min(interval, threading.TIMEOUT_MAX)):
            text = f"{purpose}: rank {rank} has waited {time.monotonic() - began:.0f} s for the hosts to connect"
            details = consult_in_meeting(done.is_set).details
            if not done.is_set():
                notice(text + details)

    thread = threading.Thread(target=keep_watch, name=THREAD_NAME, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
