"""A leader's thread that spreads faults along the tree, and who is late, whatever the leader itself is doing.

A fault carries the number of calls that its host had finished. Other hosts finish those too before it takes effect,
so a rank that leaves after its last collective doesn't fail that collective elsewhere.
"""

import contextlib
import json
import math
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from halay._config import THREAD_NAME
from halay._transport.between.host import Host, Phase
from halay._transport.between.waits import TICK_SECONDS
from halay._transport.interface import Cause

_LINGER_SECONDS = 10.0
# If no host has a call to finish, the wait only lets the alarm get out.
_SHORT_LINGER_SECONDS = 0.1
# A leader that ends with os._exit() says nothing, but what it has sent may be enough to finish the current call.
_GRACE_SECONDS = 0.25
_MAX_NAMED = 64


class _Alarm(NamedTuple):
    after_calls: int
    cause: int
    culprit: int
    # The leader that cannot reach the culprit. To the culprit's host, it is that one who cannot be reached.
    witness: int | None = None


class _Line:
    """The second connection to a neighbour. The first belongs to whichever thread drives the process set."""

    def __init__(self, connection: socket.socket, member: int, unreachable_seconds: float) -> None:
        self.connection = connection
        self.member = member
        self.unread = b""
        self.late: list[int] = []
        self.told_late: list[int] = []
        self.told_alarm: _Alarm | None = None
        self.has_raised_alarm = self.has_ended = self.is_shut = False
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if unreachable_seconds < math.inf:  # Kernels answer these probes, so a busy process isn't taken for dead.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
                connection.setsockopt(socket.IPPROTO_TCP, option, 1)
            milliseconds = min(math.ceil(unreachable_seconds * 1000), 2**31 - 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        self._unsent = b""

    def tell(self, message: object) -> None:
        self._unsent += json.dumps(message).encode() + b"\n"

    def flush(self) -> bool:
        try:
            if self._unsent:
                self._unsent = self._unsent[self.connection.send(self._unsent, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            pass
        except OSError:  # The next read meets it too.
            self._unsent = b""
        return not self._unsent


class Alarms:
    def __init__(self, host: Host, lines: Iterable[tuple[socket.socket, int]], unreachable_seconds: float) -> None:
        self._host = host
        # Gives a leader that the network has lost touch with, which need not be a neighbour.
        self.find_unreachable: Callable[[], int | None] = lambda: None
        self._lines = {line.fileno(): _Line(line, member, unreachable_seconds) for line, member in lines}
        self._alarm: _Alarm | None = None
        self._raised_at = 0.0
        self._unreachable_seconds = unreachable_seconds
        self._last_state: object = None
        self._is_closing = self._is_abandoned = False
        self._kick = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._poller = select.epoll()
        for descriptor in (self._kick, *self._lines):
            self._poller.register(descriptor, select.EPOLLIN)
        self._thread = threading.Thread(target=self._watch, name=THREAD_NAME, daemon=True)
        self._thread.start()

    def late_members(self) -> list[int]:
        return sorted(member for line in self._lines.values() for member in line.late)

    def wake_on(self, connections: Sequence[socket.socket]) -> None:
        """Wake this host's channel once, when any of these is readable."""
        with contextlib.suppress(ValueError):  # Closed from a signal handler. The channel says so next.
            for connection in connections:
                try:
                    self._poller.modify(connection, select.EPOLLIN | select.EPOLLONESHOT)
                except FileNotFoundError:
                    self._poller.register(connection, select.EPOLLIN | select.EPOLLONESHOT)

    def close(self, is_known_everywhere: Callable[[], bool]) -> None:
        """Once the channel has ended: wait until it has on every host. Until then they may need our connections."""
        self._is_closing = True
        os.eventfd_write(self._kick, 1)
        began = time.monotonic()
        try:
            while self._thread.is_alive() and not is_known_everywhere() and time.monotonic() - began < self._linger():
                self._thread.join(0.005)
        finally:
            self._is_abandoned = True
            os.eventfd_write(self._kick, 1)
            self._thread.join()
            self._poller.close()
            os.close(self._kick)

    def _linger(self) -> float:
        alarm = self._alarm
        # After a stall, some host does not answer.
        is_futile = alarm is not None and (not alarm.after_calls or alarm.cause == Cause.STALLED)
        return _SHORT_LINGER_SECONDS if is_futile else _LINGER_SECONDS

    def _watch(self) -> None:
        is_last = False
        while not is_last and not all(line.has_ended and line.is_shut for line in self._lines.values()):
            # Nothing tells this thread when the call that an alarm waits for has finished.
            for descriptor, _ in self._poller.poll(TICK_SECONDS if self._alarm is None else TICK_SECONDS / 10):
                if descriptor == self._kick:
                    os.eventfd_read(self._kick)
                elif descriptor in self._lines:
                    self._read(self._lines[descriptor])
                else:
                    self._host.channel.wake()
            is_last = self._is_abandoned
            if (member := self.find_unreachable()) is not None:
                self._raise(_Alarm(0, Cause.UNREACHABLE, member, self._host.me))
            is_over = self._settle()
            if self._alarm is None:
                self._spread_lateness()
            self._spread_alarm(is_over)

    def _read(self, line: _Line) -> None:
        cause = Cause.DIED
        try:
            data = line.connection.recv(65536)
        except BlockingIOError:
            return
        except OSError as error:
            data, cause = b"", cause if isinstance(error, ConnectionError) else Cause.UNREACHABLE
        if not data:
            line.has_ended = True
            self._poller.unregister(line.connection)
            if not line.has_raised_alarm:
                self._raise(_Alarm(0, cause, line.member, self._host.me if cause is Cause.UNREACHABLE else None))
        *messages, line.unread = (line.unread + data).split(b"\n")
        for message in map(json.loads, messages):
            if "alarm" in message:
                line.has_raised_alarm = True
                self._raise(_Alarm(*message["alarm"]))
            else:
                line.late = message["late"]

    def _raise(self, alarm: _Alarm) -> None:
        if self._alarm is None or alarm.after_calls < self._alarm.after_calls:
            self._alarm = alarm
            self._raised_at = time.monotonic()

    def _settle(self) -> bool:
        """Whether this host has stopped for good."""
        host = self._host
        if self._alarm is not None and self._is_due(self._alarm):
            _, cause, culprit, witness = self._alarm
            host.fail(Cause(cause), witness if witness is not None and culprit == host.me else culprit)
        fault = host.fault()
        # A leader that is inside a call may yet finish it.
        if fault is None or not (host.phase is Phase.IDLE or self._is_closing):
            return False
        self._raise(_Alarm(host.finished_calls, *fault))
        return True

    def _is_due(self, alarm: _Alarm) -> bool:
        if self._host.is_broken:
            return True
        age = time.monotonic() - self._raised_at
        if self._host.finished_calls < alarm.after_calls:
            # What the other host has sent may never arrive, and nothing watches a host that has said goodbye.
            return age > max(self._unreachable_seconds, _LINGER_SECONDS)
        return bool(alarm.after_calls) or self._host.phase is not Phase.RUNNING or age > _GRACE_SECONDS

    def _spread_alarm(self, is_over: bool) -> None:
        """Shutting a line says that every host on this side of it has stopped."""
        open_lines = {line for line in self._lines.values() if not line.has_ended}
        for line in self._lines.values():
            if line.is_shut:
                continue
            if line.told_alarm != self._alarm:
                line.told_alarm = self._alarm
                line.tell({"alarm": self._alarm})
            if line.flush() and is_over and open_lines <= {line}:
                line.is_shut = True
                with contextlib.suppress(OSError):
                    line.connection.shutdown(socket.SHUT_WR)

    def _spread_lateness(self) -> None:
        # A host that gets on with its calls is never late, so a healthy job sends next to nothing.
        state = (self._host.finished_calls, self._host.phase)
        own = self._host.late_members() if state == self._last_state else []
        self._last_state = state
        # A leader that is frozen, or holds the GIL, cannot say that it is late.
        awaited = self._host.awaited_leader
        heard = {line: line.late or [line.member] * (line.member == awaited) for line in self._lines.values()}
        for line in self._lines.values():
            others = [member for other, members in heard.items() if other is not line for member in members]
            late = sorted(own + others)[:_MAX_NAMED]
            if late != line.told_late and line.flush():
                line.told_late = late
                line.tell({"late": late})
