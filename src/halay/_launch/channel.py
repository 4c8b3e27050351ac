"""One end of a link, for a process that must never block on it."""

import collections
import itertools
import os

from halay._launch.link import CHUNK_BYTES

_PIECES_AT_ONCE = 64


class Channel:
    def __init__(self, reading: int, writing: int) -> None:
        self.reading, self.writing = reading, writing
        self.is_open = True
        self.backlog = 0  # In bytes.
        # Not one buffer, so that what goes to every host is in memory once.
        self._outbox: collections.deque[memoryview] = collections.deque()
        for descriptor in (reading, writing):
            os.set_blocking(descriptor, False)

    def send(self, data: bytes) -> None:
        if self.is_open:
            self._outbox.append(memoryview(data))
            self.backlog += len(data)

    def flush(self) -> None:
        """Write as much of the backlog as fits."""
        if not self._outbox:
            return
        try:
            written = os.writev(self.writing, list(itertools.islice(self._outbox, _PIECES_AT_ONCE)))
        except BlockingIOError:
            return
        except ConnectionError:  # The peer's last words can still be read.
            written = self.backlog
        self.backlog -= written
        while self._outbox and written >= len(self._outbox[0]):
            written -= len(self._outbox.popleft())
        if written:
            self._outbox[0] = self._outbox[0][written:]

    def read(self) -> bytes:
        """What has arrived, which may be nothing."""
        try:
            if data := os.read(self.reading, 4 * CHUNK_BYTES):
                return data
        except BlockingIOError:
            return b""
        except ConnectionError:
            pass
        self.abandon()
        return b""

    def abandon(self) -> None:
        self.is_open = False
        self._outbox.clear()
        self.backlog = 0
