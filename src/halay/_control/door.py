"""TCP connections between the hosts of one job. Each side proves that it knows the job's secret.

    door: a random challenge    caller: its hello, signed with that, and a challenge    door: a signed welcome

A door has a name, which is signed too. So a call that reaches another door of the same job fails as well.
"""

import contextlib
import errno
import functools
import os
import queue
import select
import selectors
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from halay._config import THREAD_NAME
from halay._control.messages import BadMessageError, Message, StreamReader, frame, receive_exactly

_CHALLENGE_BYTES = 16
# Callers that have yet to prove themselves. Beyond this many, the one that has been silent longest is dropped.
_MAX_UNPROVEN = 256
_ATTEMPTS = 5
ANSWER_SECONDS = 60.0
CHECK_SECONDS = 0.02

# A wait calls this every `CHECK_SECONDS`. What it raises ends the wait.
Check = Callable[[], object]


@dataclass
class _Visit:
    challenge: str = field(default_factory=lambda: os.urandom(_CHALLENGE_BYTES).hex())
    reader: StreamReader = field(default_factory=StreamReader)


class Door(contextlib.AbstractContextManager["Door"]):
    """Listens from construction, and answers from `open()`. A hello of `{}` is a probe, and is only answered."""

    def __init__(self, ip: str = "", port: int = 0) -> None:
        is_dual = not ip and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if is_dual or ":" in ip else socket.AF_INET
        self.listener = socket.create_server(
            (ip, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_dual
        )
        self.listener.setblocking(False)
        self.port: int = self.listener.getsockname()[1]
        self._stop = os.eventfd(0, os.EFD_CLOEXEC)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self.listener, selectors.EVENT_READ)
        self._selector.register(self._stop, selectors.EVENT_READ)
        self._unproven: dict[socket.socket, _Visit] = {}
        self._admitted: queue.SimpleQueue[tuple[Message, socket.socket]] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def open(self, secret: str, name: str, on_caller: Callable[[], object] = bool) -> None:
        """The door's thread calls `on_caller` whenever `take` has one more."""
        self._on_caller = on_caller
        self._thread = threading.Thread(target=self._serve, args=(f"{secret}/{name}",), name=THREAD_NAME, daemon=True)
        self._thread.start()

    def take(self, seconds: float) -> tuple[Message, socket.socket] | None:
        """The next caller's hello and its connection, which is then the taker's to close."""
        try:
            return self._admitted.get(timeout=seconds)
        except queue.Empty:
            return None

    def stop(self) -> None:
        """Admit nobody else. Those that are in can still be taken."""
        if self._thread is not None:
            os.eventfd_write(self._stop, 1)
            self._thread.join()

    def __exit__(self, *exception: object) -> None:
        self.stop()
        while not self._admitted.empty():
            self._admitted.get()[1].close()
        for connection in (self.listener, *self._unproven):
            connection.close()
        self._selector.close()
        os.close(self._stop)

    def _serve(self, key: str) -> None:
        while True:
            for event, _ in self._selector.select():
                if not isinstance(event.fileobj, socket.socket):
                    return
                if event.fileobj is self.listener:
                    self._accept()
                elif event.fileobj in self._unproven:
                    self._hear(event.fileobj, key)

    def _accept(self) -> None:
        if len(self._unproven) >= _MAX_UNPROVEN:
            self._release(next(iter(self._unproven))).close()
        try:
            connection, _ = self.listener.accept()
        except OSError:  # The caller has gone, or there are no descriptors left.
            if self._unproven:
                self._release(next(iter(self._unproven))).close()
            time.sleep(0.001)
            return
        connection.setblocking(False)
        visit = self._unproven[connection] = _Visit()
        self._selector.register(connection, selectors.EVENT_READ)
        with contextlib.suppress(OSError):  # The hang-up is seen by the next read.
            connection.send(bytes.fromhex(visit.challenge), socket.MSG_NOSIGNAL)

    def _hear(self, connection: socket.socket, key: str) -> None:
        visit = self._unproven[connection]
        try:
            message = visit.reader.read(connection, f"{key}/caller/{visit.challenge}")
            if message is None:
                return
            hello = dict(message["hello"])
            connection.send(frame({}, f"{key}/door/{message['challenge']}"), socket.MSG_NOSIGNAL)
        except (OSError, ValueError, KeyError, TypeError):
            hello = {}
        self._release(connection)
        if hello:
            self._admitted.put((hello, connection))
            self._on_caller()
        else:
            connection.close()

    def _release(self, connection: socket.socket) -> socket.socket:
        del self._unproven[connection]
        self._selector.unregister(connection)
        return connection


def call(
    ip: str, port: int, secret: str, name: str, hello: Message, seconds: float = ANSWER_SECONDS, check: Check = bool
) -> socket.socket:
    """Connect to a door. Raises OSError if it is not there, or is not this job's door of that name."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        connection = dial(ip, port, seconds, check)
        try:
            introduce(connection, secret, name, hello, seconds, check)
        except BaseException as error:
            connection.close()
            # A door that is crowded hangs up on some callers.
            if not isinstance(error, ConnectionError) or not attempts_left:
                raise
        else:
            break
    return connection


def dial(ip: str, port: int, seconds: float, check: Check) -> socket.socket:
    """`ip` may also be a name."""
    *preferred, last = socket.getaddrinfo(ip, port, type=socket.SOCK_STREAM)
    for family, *_, address in preferred:
        with contextlib.suppress(OSError):
            return _connect(family, address, seconds, check)
    return _connect(last[0], last[-1], seconds, check)


def _connect(family: int, address: tuple[object, ...], seconds: float, check: Check) -> socket.socket:
    with contextlib.ExitStack() as unless_connected:
        connection = unless_connected.enter_context(socket.socket(family))
        connection.setblocking(False)
        if (code := connection.connect_ex(address)) == errno.EINPROGRESS:
            _wait_for(connection, select.POLLOUT, time.monotonic() + seconds, check)
            code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))
        unless_connected.pop_all()
    return connection


def introduce(connection: socket.socket, secret: str, name: str, hello: Message, seconds: float, check: Check) -> None:
    """The caller's side of the handshake. It leaves the connection with a time-out."""
    key, challenge = f"{secret}/{name}", os.urandom(_CHALLENGE_BYTES).hex()
    connection.settimeout(min(seconds, ANSWER_SECONDS))
    wait = functools.partial(_wait_for, connection, select.POLLIN, time.monotonic() + seconds, check)
    theirs = b""
    while len(theirs) < _CHALLENGE_BYTES:
        wait()
        theirs += receive_exactly(connection, 1)
    message = frame({"hello": hello, "challenge": challenge}, f"{key}/caller/{theirs.hex()}")
    connection.sendall(message, socket.MSG_NOSIGNAL)
    reader = StreamReader()
    try:
        wait()
        while reader.read(connection, f"{key}/door/{challenge}") is None:
            wait()
    except BadMessageError as error:
        raise OSError("something else than this job answers there") from error


def _wait_for(connection: socket.socket, event: int, deadline: float, check: Check) -> None:
    poller = select.poll()
    poller.register(connection, event)
    while not poller.poll(CHECK_SECONDS * 1000):
        check()
        if time.monotonic() > deadline:
            raise TimeoutError("timed out")
