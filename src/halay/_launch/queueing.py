"""A wait for Ray or Spark to find room for a job, which the user is reminded of now and then."""

import time

_FIRST_NOTICE_SECONDS, _NOTICE_SECONDS = 20.0, 60.0


class WaitForRoom:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self._next_notice = _FIRST_NOTICE_SECONDS

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def take_notice(self) -> bool:
        """Whether one is due."""
        is_due = self.seconds >= self._next_notice
        if is_due:
            self._next_notice += _NOTICE_SECONDS
        return is_due
