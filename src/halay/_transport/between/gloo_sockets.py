"""The TCP sockets of a Gloo group, which Gloo neither watches nor lets go of while it connects.

Each member listens at an address that it puts in the store, and every connection has one of those at an end.
"""

import contextlib
import os
import socket
import struct
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from halay._transport.forks import close_in_children
from halay._transport.silence import measure_silence, probe_when_idle, tcp_state

_Address = tuple[str, int]

_SIZE = struct.Struct("N")
_SEQUENCE_NUMBER = struct.Struct("n")
_SYN_SENT = 2
_SO_PEERNAME = 28  # Unlike getpeername(), it answers for a socket that is still connecting.
_LOOK_SECONDS = 0.25


class _Link(NamedTuple):
    host: int
    connection: socket.socket  # A duplicate, as Gloo closes its own at the first error.


class GlooSockets:
    def __init__(self, host: int, hosts: int, unreachable_seconds: float) -> None:
        self._host = host
        self._hosts = hosts
        self._limit = unreachable_seconds
        self._listeners: dict[_Address, int] = {}
        self._own: _Address | None = None
        self._links: list[_Link] = []
        self._next_look = time.monotonic() + _LOOK_SECONDS
        self._calling_since: dict[int, float] = {}
        self._has_stood_in = False

    def learn(self, entries: Mapping[str, bytes]) -> None:
        """From the store. An entry is a hostname and an address, each after its size, under its member's number."""
        if len(self._listeners) == len(entries):
            return
        for key, entry in entries.items():
            with contextlib.suppress(ValueError, OSError, struct.error):
                host = int(key.rpartition("/")[2])
                address = _parse_address(entry[2 * _SIZE.size + _SIZE.unpack_from(entry)[0] :])
                self._listeners[address] = host
                if host == self._host:
                    self._own = address

    def find_unanswered_call(self) -> int | None:
        """While Gloo connects: a host that it has been calling for too long."""
        now = time.monotonic()
        if now < self._next_look:
            return None
        self._next_look = now + _LOOK_SECONDS
        for host, connection in self._find():
            if tcp_state(connection) == _SYN_SENT and now - self._calling_since.setdefault(host, now) > self._limit:
                return host
        return None

    def find_refused_call(self, error: str) -> int | None:
        named = (host for (ip, port), host in self._listeners.items() if f"[{ip}]:{port}" in error)
        return next(named, None) if "SO_ERROR" in error else None

    def end_connecting(self) -> None:
        """Fail Gloo's call, and hang up in place of each caller that it waits for. Repeat it, as Gloo calls again."""
        for _, connection in self._find():
            if tcp_state(connection) == _SYN_SENT:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        if self._own is not None and not self._has_stood_in:
            self._has_stood_in = True
            for host in set(range(self._hosts)) - {self._host}:
                with contextlib.suppress(OSError), socket.create_connection(self._own, _LOOK_SECONDS) as stand_in:
                    stand_in.send(_SEQUENCE_NUMBER.pack(host), socket.MSG_NOSIGNAL)

    def watch(self) -> None:
        """Once connected: have the kernels probe each other on idle connections, which they do for a busy process."""
        self._links = [_Link(host, close_in_children(_duplicate(connection))) for host, connection in self._find()]
        for _, connection in self._links:
            probe_when_idle(connection, self._limit)

    def find_silent_host(self) -> int | None:
        now = time.monotonic()
        if now < self._next_look:
            return None
        longest = 0.0
        for host, connection in self._links:
            silence, is_unanswered = measure_silence(connection)
            if silence > self._limit and is_unanswered:
                return host
            longest = max(longest, silence)
        self._next_look = now + max(self._limit - longest, _LOOK_SECONDS)
        return None

    def close(self) -> None:
        """Gloo then closes its connections by itself. Asked from another thread, it takes 10 ms for each."""
        while self._links:
            with self._links.pop().connection as connection, contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RD)

    def _find(self) -> Iterator[_Link]:
        """Each connection is valid until the next."""
        try:
            descriptors = list(map(int, os.listdir("/proc/self/fd")))
        except OSError:
            return
        for descriptor in descriptors:
            # Only a match is duplicated: closing a duplicate of a shared memory would drop this process's lock on it.
            try:
                with _borrow(descriptor) as borrowed:
                    if self._identify(borrowed) is None:
                        continue
                    duplicate = _duplicate(borrowed)
            except OSError:
                continue
            with duplicate:
                if (host := self._identify(duplicate)) is not None:  # The number may have been used again.
                    yield _Link(host, duplicate)

    def _identify(self, connection: socket.socket) -> int | None:
        try:
            if connection.family not in (socket.AF_INET, socket.AF_INET6):
                return None
            size = 16 if connection.family == socket.AF_INET else 28
            peer = _parse_address(connection.getsockopt(socket.SOL_SOCKET, _SO_PEERNAME, size))
            if connection.getsockname()[:2] != self._own:
                return None if peer == self._own else self._listeners.get(peer)
        except OSError:
            return None
        # A caller is known only by its IP address. If the kernel has chosen another one, its own end does the watching.
        return next((host for (ip, _), host in self._listeners.items() if ip == peer[0] and host != self._host), None)


@contextlib.contextmanager
def _borrow(descriptor: int) -> Iterator[socket.socket]:
    borrowed = _wrap(descriptor)
    try:
        yield borrowed
    finally:
        borrowed.detach()


def _duplicate(connection: socket.socket) -> socket.socket:
    return _wrap(os.dup(connection.fileno()))


def _wrap(descriptor: int) -> socket.socket:
    # With this type, Python leaves the descriptor's mode alone, whatever socket.setdefaulttimeout() says.
    return socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)


def _parse_address(sockaddr: bytes) -> _Address:
    (family,), port = struct.unpack_from("H", sockaddr), int.from_bytes(sockaddr[2:4])
    return socket.inet_ntop(family, sockaddr[4:8] if family == socket.AF_INET else sockaddr[8:24]), port
