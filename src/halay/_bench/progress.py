"""Says what is being measured and how far along the run is: on one live line of a terminal, or else in plain lines."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Mapping

_ERASE_LINE = "\r\x1b[K"


class Progress:
    def __init__(self, expected_seconds: Mapping[str, float], repeats: int) -> None:
        """`expected_seconds` has each part's, and so gives its share of the whole."""
        total = sum(expected_seconds.values()) or 1
        self._shares = {part: seconds / total for part, seconds in expected_seconds.items()}
        self._repeats = repeats
        self._done = 0.0
        self._began = time.monotonic()
        self._is_live = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"

    def say(self, text: str) -> None:
        """A line that stays."""
        self.clear()
        print(text, file=sys.stderr)

    def stage(self, part: str, share: float, title: str) -> Callable[[int], None]:
        """Begins a stage that is that share of its part, and returns what to call before each of its repeats."""
        start, share = self._done, self._shares[part] * share
        self._done += share
        self._show(start, title)

        def on_repeat(repeat: int) -> None:
            if self._is_live:
                self._show(start + share * repeat / self._repeats, f"{title}, repeat {repeat + 1} of {self._repeats}")

        return on_repeat

    def clear(self) -> None:
        if self._is_live:
            with contextlib.suppress(OSError):  # after a hang-up
                print(_ERASE_LINE, end="", file=sys.stderr, flush=True)

    def _show(self, done: float, title: str) -> None:
        minutes, seconds = divmod(round(time.monotonic() - self._began), 60)
        line = f"[{done:3.0%}, {minutes}:{seconds:02}] {title}"
        if self._is_live:
            # A line that wraps could not be erased.
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            print(_ERASE_LINE + line[: width - 1], end="", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr)
