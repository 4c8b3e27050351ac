"""Rounds between the hosts' leaders: posts are merged on the way up a tree, and the root's answer comes down."""

import enum
import select
import socket
import struct
from collections.abc import Callable, Sequence

from halay._errors import HorovodInternalError
from halay._transport.between.waits import Waiter

_HEADER = struct.Struct("<BQ")
TICKET_BYTES = 32
# Stands for tickets that differ, and so agrees with none.
_NO_TICKET = bytes(TICKET_BYTES)
_READ_BYTES = 64 * 1024


class _Kind(enum.IntEnum):
    POST = 1
    ANSWER = 2
    VOID = 3
    # A child that sleeps asks to be told when a round opens. So a round that finds nobody asleep wakes nobody.
    LISTENING = 4
    OPEN = 5


class Edge:
    """The connection to one neighbour, whose leader is `member`."""

    def __init__(self, connection: socket.socket, member: int, waiter: Waiter) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self.is_listening = False
        self._member = member
        self._waiter = waiter
        self._unread = bytearray()
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(connection, select.POLLIN)
        self._writable.register(connection, select.POLLOUT)

    def send(self, kind: _Kind, body: bytes = b"") -> None:
        unsent = memoryview(_HEADER.pack(kind, len(body)) + body)
        while unsent:
            try:
                unsent = unsent[self.connection.send(unsent, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                self._waiter.until(lambda seconds: self._writable.poll(seconds * 1000), self._member)
            except OSError as error:
                self._break(str(error))

    def receive(self) -> tuple[int, bytes]:
        while True:
            if len(self._unread) >= _HEADER.size:
                kind, length = _HEADER.unpack_from(self._unread)
                end = _HEADER.size + length
                if len(self._unread) >= end:
                    body = bytes(self._unread[_HEADER.size : end])
                    del self._unread[:end]
                    return kind, body
            self._waiter.until(lambda seconds: self._readable.poll(seconds * 1000), self._member)
            self._read()

    def peek(self) -> int | None:
        """The kind of the next message, if it has begun to arrive."""
        if not self._unread:
            self._read()
        return self._unread[0] if self._unread else None

    def _read(self) -> None:
        try:
            data = self.connection.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError as error:
            self._break(str(error))
        if not data:
            self._break("it was closed")
        self._unread += data

    def _break(self, reason: str) -> None:
        self._waiter.explain(HorovodInternalError(f"The connection to another host has failed: {reason}."))


class Tree:
    def __init__(self, parent: Edge | None, children: Sequence[Edge]) -> None:
        self._parent = parent
        self._children = children
        self.edges = [*children, parent] if parent else list(children)

    def round(
        self,
        ticket: bytes,
        post: bytes,
        merge: Callable[[list[bytes]], bytes] = b"".join,
        conclude: Callable[[bytes], bytes] = bytes,
    ) -> bytes | None:
        """What the root concludes from all posts, merged in the hosts' order. None unless all tickets are equal."""
        for child in self._children:
            if child.is_listening:
                child.is_listening = False
                child.send(_Kind.OPEN)
        posts = [post]
        for child in self._children:
            while (message := child.receive())[0] == _Kind.LISTENING:
                child.send(_Kind.OPEN)
            posts.append(message[1][TICKET_BYTES:])
            if not message[1].startswith(ticket):
                ticket = _NO_TICKET
        merged = b"" if ticket == _NO_TICKET else merge(posts) if self._children else post

        if self._parent is None:
            kind, answer = (_Kind.VOID, b"") if ticket == _NO_TICKET else (_Kind.ANSWER, conclude(merged))
        else:
            self._parent.is_listening = False
            self._parent.send(_Kind.POST, ticket + merged)
            while (message := self._parent.receive())[0] == _Kind.OPEN:
                pass
            kind, answer = _Kind(message[0]), message[1]
        for child in self._children:
            child.send(kind, answer)
        return answer if kind is _Kind.ANSWER else None

    def is_round_open(self) -> bool:
        """If not, one of the `edges` becomes readable when that changes."""
        for edge in self.edges:
            # Each edge is left with nothing unread, or a message behind LISTENING would wake nobody.
            while (kind := edge.peek()) == _Kind.LISTENING:
                edge.receive()
                edge.is_listening = True
            if kind is not None:
                return True
        if self._parent is not None and not self._parent.is_listening:
            self._parent.is_listening = True
            self._parent.send(_Kind.LISTENING)
        return False
