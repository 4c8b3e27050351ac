"""An agent's input and output: the link, the ranks' pipes and its own signals. No write blocks."""

import collections
import contextlib
import fcntl
import math
import os
import select
import time
from collections.abc import Iterable

from halay._launch.channel import Channel
from halay._launch.heartbeat import BEAT_SECONDS, Metronome
from halay._launch.link import CHUNK_BYTES, WINDOW_BYTES, Frame, FrameReader, Kind, pack
from halay._launch.processes import watch_signals

# Past this, the pipes are left to fill: a slow reader slows the ranks down, and memory stays bounded.
_BACKLOG_BYTES = 1024 * 1024
_SILENCE_BEFORE_START_SECONDS = 120.0


class Relay:
    def __init__(self, link: Channel, signals: Iterable[int], *, to_switchboard: bool) -> None:
        self.silence_limit = _SILENCE_BEFORE_START_SECONDS
        self.backlog_limit = _BACKLOG_BYTES
        self._link = link
        self._reader = FrameReader()
        self._pipes: dict[int, tuple[Kind, int]] = {}
        self._signals, self._wake = watch_signals(signals)
        self._posted: collections.deque[bytes] = collections.deque()
        self._metronome = Metronome() if to_switchboard else None
        self._silence = 0.0
        self._credit = WINDOW_BYTES if to_switchboard else math.inf
        self._input: int | None = None
        self._unwritten_input = b""

    @property
    def connected(self) -> bool:
        return self._link.is_open

    def open_pipe(self, kind: Kind, rank: int) -> int:
        """The writing end of a pipe whose bytes go to the launcher. The caller closes it."""
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        self._pipes[reading] = (kind, rank)
        return writing

    def open_input(self) -> int:
        """The reading end of a pipe that carries the launcher's standard input. The caller closes it."""
        reading, self._input = os.pipe()
        os.set_blocking(self._input, False)
        return reading

    def send(self, frame: bytes) -> None:
        self._send_posted()
        self._link.send(frame)

    def post(self, frame: bytes) -> None:
        """`send`, for another thread."""
        self._posted.append(frame)
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake, b"\0")

    def wait(self, seconds: float | None) -> tuple[list[Frame], list[int]]:
        """Move output and input along. Return the launcher's orders and the signals that arrived."""
        if self._metronome and self.connected:
            seconds = min(self._metronome.seconds_to_beat(time.monotonic()), math.inf if seconds is None else seconds)
        frames: list[Frame] = []
        signals: list[int] = []
        for descriptor, _ in self._poll(seconds):
            if descriptor == self._signals:
                signals += filter(None, os.read(descriptor, CHUNK_BYTES))
            elif descriptor in self._pipes:
                self._read_pipe(descriptor, CHUNK_BYTES)
            elif descriptor == self._input:
                self._write_input()
            elif descriptor == self._link.reading and (data := self._link.read()):
                self._silence = 0.0
                frames = self._reader.feed(data)
        orders = [frame for frame in frames if not self._absorb(frame)]
        self._beat()
        self._send_posted()
        self._link.flush()
        return orders, signals

    def finish(self, last_frame: bytes) -> None:
        """Deliver what the pipes still hold. Their ends may never come, if a stranger holds them."""
        for pipe in list(self._pipes):
            self._read_pipe(pipe, fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))
        for pipe in list(self._pipes):
            self._close_pipe(pipe)
        self.send(last_frame)
        while self._link.backlog:
            self.wait(None)

    def _poll(self, seconds: float | None) -> list[tuple[int, int]]:
        wanted = {self._signals: select.POLLIN}
        if self.connected:
            wanted[self._link.reading] = select.POLLIN
        if self._link.backlog:
            wanted[self._link.writing] = wanted.get(self._link.writing, 0) | select.POLLOUT
        if not self.connected or (self._link.backlog < self.backlog_limit and self._credit > 0):
            wanted |= dict.fromkeys(self._pipes, select.POLLIN)
        if self._input is not None and self._unwritten_input:
            wanted[self._input] = select.POLLOUT
        poll = select.poll()
        for descriptor, events in wanted.items():
            poll.register(descriptor, events)
        return poll.poll(None if seconds is None else seconds * 1000)

    def _absorb(self, frame: Frame) -> bool:
        if frame.kind is Kind.CREDIT:
            self._credit += frame.fields()["count"]
        elif frame.kind is Kind.STDIN:
            self._unwritten_input = frame.body
            if not frame.body:
                self._close_input()
        return frame.kind in (Kind.CREDIT, Kind.STDIN, Kind.BEAT)

    def _beat(self) -> None:
        if self._metronome and self._metronome.take_beat(time.monotonic()):
            self.send(pack(Kind.BEAT))
            self._silence += BEAT_SECONDS
            if self._silence > self.silence_limit:
                self._link.abandon()

    def _send_posted(self) -> None:
        while self._posted:
            self._link.send(self._posted.popleft())

    def _read_pipe(self, pipe: int, limit: int) -> None:
        with contextlib.suppress(BlockingIOError):
            if data := os.read(pipe, limit):
                self._credit -= len(data)
                self.send(pack(*self._pipes[pipe], data))
            else:
                self._close_pipe(pipe)

    def _close_pipe(self, pipe: int) -> None:
        self.send(pack(*self._pipes.pop(pipe), b""))
        os.close(pipe)

    def _write_input(self) -> None:
        assert self._input is not None
        try:
            self._unwritten_input = self._unwritten_input[os.write(self._input, self._unwritten_input) :]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._close_input()
        if not self._unwritten_input:
            self.send(pack(Kind.MORE_INPUT))

    def _close_input(self) -> None:
        if self._input is not None:
            os.close(self._input)
            self._input = None
