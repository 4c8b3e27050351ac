"""An agent's input and output: the link, the ranks' pipes and its own signals. No write blocks."""

import contextlib
import fcntl
import os
import select
import signal
import socket
from collections.abc import Iterable

from halay._launch.link import CHUNK_BYTES, Frame, FrameReader, Kind, pack

# Past this, the pipes are left to fill: a slow reader slows the ranks down, and memory stays bounded.
_BACKLOG_BYTES = 1024 * 1024


class Relay:
    def __init__(self, link: socket.socket, signals: Iterable[int]) -> None:
        self.connected = True
        self._link = link
        self._link.setblocking(False)
        self._reader = FrameReader()
        self._backlog = bytearray()
        self._pipes: dict[int, tuple[Kind, int]] = {}
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in signals:
            signal.signal(number, lambda number, frame: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

    def open_pipe(self, kind: Kind, rank: int) -> int:
        """The writing end of a pipe whose bytes go to the launcher. The caller closes it."""
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        self._pipes[reading] = (kind, rank)
        return writing

    def send(self, frame: bytes) -> None:
        if self.connected:
            self._backlog += frame

    def wait(self, seconds: float | None) -> tuple[list[Frame], list[int]]:
        """Move output along. Return the launcher's frames and the signals that arrived."""
        poll = select.poll()
        poll.register(self._signals, select.POLLIN)
        if self.connected:
            poll.register(self._link, select.POLLIN | (select.POLLOUT if self._backlog else 0))
        if len(self._backlog) < _BACKLOG_BYTES:
            for pipe in self._pipes:
                poll.register(pipe, select.POLLIN)
        frames: list[Frame] = []
        signals: list[int] = []
        for descriptor, _ in poll.poll(None if seconds is None else seconds * 1000):
            if descriptor == self._signals:
                signals += os.read(descriptor, CHUNK_BYTES)
            elif descriptor in self._pipes:
                self._read_pipe(descriptor, CHUNK_BYTES)
            else:
                frames = self._exchange()
        return frames, signals

    def finish(self, last_frame: bytes) -> None:
        """Deliver what the pipes still hold. Their ends may never come, if a stranger holds them."""
        for pipe in list(self._pipes):
            self._read_pipe(pipe, fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))
        for pipe in list(self._pipes):
            self._close_pipe(pipe)
        self.send(last_frame)
        while self._backlog:
            self.wait(None)

    def _read_pipe(self, pipe: int, limit: int) -> None:
        with contextlib.suppress(BlockingIOError):
            if data := os.read(pipe, limit):
                self.send(pack(*self._pipes[pipe], data))
            else:
                self._close_pipe(pipe)

    def _close_pipe(self, pipe: int) -> None:
        self.send(pack(*self._pipes.pop(pipe), b""))
        os.close(pipe)

    def _exchange(self) -> list[Frame]:
        try:
            if self._backlog:
                with contextlib.suppress(BlockingIOError):
                    del self._backlog[: self._link.send(self._backlog)]
            if data := self._link.recv(CHUNK_BYTES):
                return self._reader.feed(data)
        except BlockingIOError:
            return []
        except ConnectionError:
            pass
        self.connected = False
        self._backlog.clear()
        return []
