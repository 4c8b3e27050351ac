"""The process that collects the events of all ranks and writes them. It ends when the last rank has hung up.

Rank 0 starts it. As a thread of that rank it would miss what matters most: what the others do once rank 0 has been
killed, is frozen, or holds the GIL.
"""

import contextlib
import json
import os
import resource
import selectors
import signal
import socket
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from halay._control.door import Door
from halay._timing.reports import Pipe
from halay._timing.talk import DOOR_NAME, Frame, Plan, Word, take_frames
from halay._timing.trace_file import TraceFile

# For a rank to obey. One that is frozen must not hold up rank 0.
_OBEY_SECONDS = 5.0
_READ_BYTES = 1 << 20


@dataclass(eq=False)
class _Rank:
    process: int
    shift: float
    buffer: bytearray = field(default_factory=bytearray)
    has_said_goodbye: bool = False


class Scribe:
    def __init__(self, origin: float, pipe: int | None) -> None:
        self.origin = origin
        self._pipe = pipe
        self._file: TraceFile | Pipe | None = None
        self._number = 0
        self._selector = selectors.DefaultSelector()
        self._ranks: dict[socket.socket, _Rank] = {}
        # Rank 0's connection while its order is under way, when it is answered at the latest, and who has yet to obey.
        self._order: tuple[socket.socket, Frame, float] | None = None
        self._awaited: set[socket.socket] = set()

    def open(self, number: int, plan: Plan) -> None:
        self._close_file()
        if plan.is_launchers and self._pipe is not None:
            self._file = Pipe(self._pipe)
        else:
            self._file = TraceFile(plan.path, self.origin, plan.is_continued)
            self.origin = self._file.origin
        self._number = number

    def serve(self, door: Door, bell: int, starter: int) -> None:
        """No more ranks call once `starter` has ended."""
        for descriptor in (bell, starter):
            self._selector.register(descriptor, selectors.EVENT_READ)
        is_open = True
        while is_open or self._ranks:
            for key, _ in self._selector.select(0.1 if self._order else None):
                if isinstance(key.fileobj, socket.socket):
                    self._read(key.fileobj)
                    continue
                if key.fd == starter:
                    self._selector.unregister(starter)
                    door.stop()
                    door.listener.close()
                    is_open = False
                else:
                    os.eventfd_read(bell)
                while caller := door.take(0):
                    self._admit(*caller)
            self._conclude()

    def _admit(self, hello: dict[str, Any], connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A host that is cut off never hangs up.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            connection.setsockopt(socket.IPPROTO_TCP, option, 10)
        self._ranks[connection] = _Rank(hello["process"], hello["shift"])
        self._selector.register(connection, selectors.EVENT_READ)

    def _read(self, connection: socket.socket) -> None:
        rank, data = self._ranks[connection], b""
        with contextlib.suppress(OSError):
            data = connection.recv(_READ_BYTES)
        rank.buffer += data
        for frame in take_frames(rank.buffer):
            self._hear(connection, frame)
        if not data:
            self._selector.unregister(connection)
            self._awaited.discard(connection)
            del self._ranks[connection]
            connection.close()
            if not rank.has_said_goodbye:
                now = (time.monotonic() + rank.shift) * 1e6
                mark = {"ph": "i", "pid": rank.process, "tid": 1, "ts": now, "name": "ENDED_ABRUPTLY", "s": "t"}
                self._write(json.dumps(mark).encode() + b"\n")

    def _hear(self, connection: socket.socket, frame: Frame) -> None:
        if frame.word is Word.EVENTS:
            if frame.number == self._number:
                self._write(frame.body)
        elif frame.word is Word.CLOCK:
            _send(connection, frame._replace(body=b"%b %r" % (frame.body, time.monotonic())))
        elif frame.word is Word.DONE:
            if self._order and (frame.number, frame.body) == (self._order[1].number, bytes([self._order[1].word])):
                self._awaited.discard(connection)
        elif frame.word is Word.GOODBYE:
            self._ranks[connection].has_said_goodbye = True
            _send(connection, frame)
        else:
            self._pass_on(connection, frame)

    def _pass_on(self, chief: socket.socket, order: Frame) -> None:
        try:
            if order.word is Word.START:
                self.open(order.number, Plan(*json.loads(order.body)))
        except ValueError as error:
            _send(chief, Frame(Word.DONE, order.number, str(error).encode(errors="replace")))
            return
        self._order, self._awaited = (chief, order, time.monotonic() + _OBEY_SECONDS), set(self._ranks)
        for connection in self._ranks:
            _send(connection, order)

    def _conclude(self) -> None:
        if self._order and (not self._awaited or time.monotonic() > self._order[2]):
            (chief, order, _), self._order = self._order, None
            if order.word is Word.STOP:
                self._close_file()
            _send(chief, Frame(Word.DONE, order.number))

    def _write(self, lines: bytes) -> None:
        if self._file is not None:
            self._file.add(lines)
            if self._file.has_failed:
                self._close_file()
                for connection in self._ranks:
                    _send(connection, Frame(Word.FAILED, self._number))

    def _close_file(self) -> None:
        if isinstance(self._file, TraceFile):
            self._file.close()
        self._file = None


def _send(connection: socket.socket, frame: Frame) -> None:
    """A rank reads at least as often as it asks, so there is room. A hang-up is seen by the next read."""
    with contextlib.suppress(OSError):
        connection.send(frame.pack(), socket.MSG_NOSIGNAL)


def main() -> None:
    """It reads one line of settings, and answers with one."""
    # These reach the whole job, whose last calls are still to be written.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    if os.fork():  # A script that waits for all its children must not find this one.
        os._exit(0)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    given = json.loads(sys.stdin.buffer.readline())
    scribe, bell, error = Scribe(given["origin"], given["pipe"]), os.eventfd(0), ""
    try:
        if given["plan"]:
            scribe.open(1, Plan(*given["plan"]))
    except ValueError as refusal:
        error = str(refusal)
    door = Door(given["ip"])
    door.open(given["secret"], DOOR_NAME, lambda: os.eventfd_write(bell, 1))
    print(json.dumps([door.port, scribe.origin, error]), flush=True)
    scribe.serve(door, bell, sys.stdin.fileno())


if __name__ == "__main__":
    main()
