"""Makes the links of one member of a process set, each when it is first needed."""

import contextlib
import functools
import math
import os
import queue
import socket
import threading
import time
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from halay import _native
from halay._config import THREAD_NAME
from halay._control import door
from halay._control.messages import is_same_user
from halay._engine.messages.link import Link, say_goodbye
from halay._linux import memfd_create
from halay._transport.forks import close_in_children
from halay._transport.interface import Cause
from halay._transport.silence import DOUBT_SECONDS, measure_silence, probe_when_idle

_NAME_BYTES = 8
_MEMBER_BYTES = 4
_ATTEMPTS = 5


class Refusal(NamedTuple):
    """A member could not be called."""

    member: int
    cause: Cause


class Abroad(NamedTuple):
    """What a set that spans hosts needs."""

    own_ip: str
    ips: Mapping[int, str]  # Of the members on other hosts.
    secret: str
    unreachable_seconds: float


class Switch:
    """It listens from the start, but has no thread before `open`. It takes one call at a time."""

    def __init__(self, me: int, size: int, is_crowded: bool, abroad: Abroad | None) -> None:
        self._me, self._is_crowded, self._abroad = me, is_crowded, abroad
        self._name = os.urandom(_NAME_BYTES)
        self._cards: Sequence[bytes] = ()
        self._listener: socket.socket | None = None
        self._door: door.Door | None = None
        self._strangers: list[socket.socket] = []  # Callers from this host that have yet to say who they are.
        self._news: queue.SimpleQueue[Link | Refusal] = queue.SimpleQueue()
        self._dialers: list[threading.Thread] = []
        self._is_closed = False
        with contextlib.ExitStack() as cleanup:
            if size - len(abroad.ips if abroad else ()) > 1:
                self._listener = cleanup.enter_context(_local_socket())
                self._listener.bind(_local_address(self._name))
                self._listener.listen(socket.SOMAXCONN)
            if abroad:
                self._door = cleanup.enter_context(door.Door(abroad.own_ip))
                close_in_children(self._door.listener)
            self._cleanup = cleanup.pop_all()

    @property
    def card(self) -> bytes:
        """What the other members need to call this one."""
        return self._name + (self._door.port.to_bytes(2) if self._door else b"")

    def learn(self, cards: Sequence[bytes]) -> None:
        self._cards = cards

    def open(self, on_news: Callable[[], None], fault: Callable[[], object]) -> None:
        """`on_news` is called, from any thread, when `news` has more. `fault` is the process set's."""
        self._on_news, self._fault = on_news, fault
        if self._door and self._abroad:
            self._door.open(self._abroad.secret, self._name.hex(), on_news)

    def descriptors(self) -> list[int]:
        """`news` has more when one of these is readable, too."""
        return [each.fileno() for each in (self._listener, *self._strangers) if each]

    def dial(self, member: int) -> Link | None:
        """Without a link now, one or a refusal will be in the `news`."""
        if self._abroad and member in self._abroad.ips:
            thread = threading.Thread(
                target=self._dial_abroad, args=(member, self._abroad), name=THREAD_NAME, daemon=True
            )
            thread.start()
            self._dialers.append(thread)
            return None
        with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as unless_linked:
            cleanup.callback(os.close, memory := memfd_create("halay"))
            if member == self._me:
                connection, other_end = map(close_in_children, socket.socketpair())
                unless_linked.enter_context(connection)
                self._tell(self._link(member, False, other_end, memory))
            else:
                connection = unless_linked.enter_context(_local_socket())
            link = self._link(member, True, connection, memory)
            try:
                if member != self._me:
                    self._call_locally(member, connection, memory)
            except ConnectionError:
                self._tell(Refusal(member, Cause.EXITED))
                return None
            unless_linked.pop_all()
        return link

    def news(self) -> Iterator[Link | Refusal]:
        self._accept()
        for connection in self._strangers.copy():
            try:
                hello, memories, _, _ = socket.recv_fds(connection, _MEMBER_BYTES, 1)
            except BlockingIOError:
                continue
            except ConnectionError:
                hello, memories = b"", []
            if hello and not memories:
                raise OSError("This process has no file descriptors left. Raise `ulimit -n`.")
            self._strangers.remove(connection)
            if not hello:
                connection.close()
                continue
            with open(memories[0], "rb", 0) as memory:
                link = self._link(int.from_bytes(hello), False, connection, memory.fileno())
            yield link
        while self._door and (caller := self._door.take(0)):
            yield self._link(caller[0]["member"], False, self._prepare(caller[1]))
        while not self._news.empty():
            yield self._news.get()

    def is_cut(self, connection: socket.socket) -> bool:
        """For a connection to another host."""
        silence, is_unanswered = measure_silence(connection)
        return is_unanswered and silence > (self._abroad.unreachable_seconds if self._abroad else math.inf)

    def close(self, cause: Cause) -> None:
        self._is_closed = True
        with self._cleanup:
            if self._listener:
                with contextlib.suppress(OSError):
                    self._listener.shutdown(socket.SHUT_RD)  # Later callers are refused.
                    self._accept()
            for connection in self._strangers:
                with connection:
                    say_goodbye(connection, True, cause)
            for thread in self._dialers:
                thread.join()
            if self._door:
                self._door.stop()
            while self._door and (caller := self._door.take(0)):
                with caller[1] as connection:
                    say_goodbye(connection, False, cause)
            while not self._news.empty():
                if isinstance(link := self._news.get(), Link):
                    say_goodbye(link.connection, link.is_local, cause)
                    link.close()

    def _link(self, member: int, is_outgoing: bool, connection: socket.socket, memory: int = -1) -> Link:
        pipe = _native.Pipe(connection.fileno(), memory, is_outgoing, self._is_crowded)
        return Link(member, is_outgoing, memory >= 0, connection, pipe)

    def _tell(self, news: Link | Refusal) -> None:
        self._news.put(news)
        self._on_news()

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._listener:
                connection = close_in_children(self._listener.accept()[0])
                connection.setblocking(False)
                if is_same_user(connection):
                    self._strangers.append(connection)
                else:
                    connection.close()

    def _call_locally(self, member: int, connection: socket.socket, memory: int) -> None:
        """The kernel queues the call, so it needs nothing from that member."""
        connection.connect(_local_address(self._cards[member][:_NAME_BYTES]))
        if not is_same_user(connection):
            raise ConnectionRefusedError
        with contextlib.suppress(ConnectionError):  # It has just left, and the link will tell how.
            # Not socket.send_fds, which drops its flags.
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [memory]))
            connection.sendmsg([self._me.to_bytes(_MEMBER_BYTES)], [rights], socket.MSG_NOSIGNAL)

    def _dial_abroad(self, member: int, abroad: Abroad) -> None:
        try:
            self._tell(self._link(member, True, self._call_abroad(member, abroad)))
        except ConnectionError:
            # A member that has left refuses calls, and so may a firewall. The set soon knows of the first.
            deadline = time.monotonic() + DOUBT_SECONDS
            while not (self._is_closed or self._fault()) and time.monotonic() < deadline:
                time.sleep(door.CHECK_SECONDS)
            self._tell(Refusal(member, Cause.EXITED if self._fault() else Cause.UNREACHABLE))
        except OSError:
            self._tell(Refusal(member, Cause.UNREACHABLE))

    def _call_abroad(self, member: int, abroad: Abroad) -> socket.socket:
        name, port = self._cards[member][:_NAME_BYTES].hex(), int.from_bytes(self._cards[member][_NAME_BYTES:])
        for _ in range(_ATTEMPTS):  # A door that is crowded hangs up on some callers.
            connection = door.dial(abroad.ips[member], port, abroad.unreachable_seconds, self._check)
            with contextlib.suppress(ConnectionError), contextlib.ExitStack() as unless_linked:
                unless_linked.enter_context(self._prepare(connection))
                # That member answers once it sends or receives for the first time.
                check = functools.partial(self._check, connection)
                door.introduce(connection, abroad.secret, name, {"member": self._me}, math.inf, check)
                connection.setblocking(False)
                unless_linked.pop_all()
                return connection
        raise ConnectionResetError

    def _check(self, connection: socket.socket | None = None) -> None:
        if self._is_closed or (connection and self.is_cut(connection)):
            raise TimeoutError

    def _prepare(self, connection: socket.socket) -> socket.socket:
        assert self._abroad is not None
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        probe_when_idle(connection, self._abroad.unreachable_seconds)
        return close_in_children(connection)


def _local_socket() -> socket.socket:
    return close_in_children(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK))


def _local_address(name: bytes) -> str:
    return f"\0halay-messages-{name.hex()}"
