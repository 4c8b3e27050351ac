"""Joins the ranks of several hosts by plain TCP connections to rank 0, using no contestant's code."""

import contextlib
import hmac
import json
import socket
import time
from typing import Any

from halay._bench.rank.lockstep import Meeting

_SECONDS_TO_GREET = 10.0
_SECONDS_BETWEEN_CALLS = 0.05
_GREETING_BYTES = 8 + 32


class _Line:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._connection, self._reader = connection, connection.makefile("rb")

    def send(self, value: Any) -> None:
        self._connection.sendall(json.dumps(value).encode() + b"\n")

    def receive(self) -> Any:
        if not (line := self._reader.readline()):
            raise ConnectionError("another rank of the benchmark has ended")
        return json.loads(line)


class Star(Meeting):
    """No wait has a limit of its own: the launcher ends the job if a rank dies, and the benchmark if it takes long."""

    def __init__(self, address: tuple[str, int], rank: int, size: int, secret: str) -> None:
        self._is_centre = rank == 0
        greetings = [_greeting(each, secret) for each in range(size)]
        self._lines = _admit(address, greetings) if self._is_centre else [_call(address, greetings[rank])]
        self.wait()  # until the port is free again, since Gloo meets there

    def spread(self, value: Any) -> Any:
        """Rank 0's value."""
        if not self._is_centre:
            return self._lines[0].receive()
        for line in self._lines:
            line.send(value)
        return value

    def gather(self, value: int) -> list[int]:
        values = [value]
        if self._is_centre:
            values += [line.receive() for line in self._lines]
        else:
            self._lines[0].send(value)
        return list(self.spread(values))

    def wait(self) -> None:
        self.gather(0)


def _greeting(rank: int, secret: str) -> bytes:
    number = rank.to_bytes(8, "big")
    return number + hmac.digest(secret.encode(), number, "sha256")


def _admit(address: tuple[str, int], greetings: list[bytes]) -> list[_Line]:
    lines: dict[int, _Line] = {}
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    with socket.create_server(address, family=family, backlog=len(greetings)) as server:
        while len(lines) < len(greetings) - 1:
            connection, said = server.accept()[0], b""
            connection.settimeout(_SECONDS_TO_GREET)
            with contextlib.suppress(OSError), connection.makefile("rb") as reader:
                said = reader.read(_GREETING_BYTES)  # a rank sends no more until it is answered
            rank = int.from_bytes(said[:8], "big")
            if 0 < rank < len(greetings) and rank not in lines and hmac.compare_digest(said, greetings[rank]):
                lines[rank] = _Line(connection)
                lines[rank].send(None)
            else:
                connection.close()
    return [lines[rank] for rank in sorted(lines)]


def _call(address: tuple[str, int], greeting: bytes) -> _Line:
    while True:
        try:
            connection = socket.create_connection(address)
        except ConnectionRefusedError:  # rank 0 is still starting
            time.sleep(_SECONDS_BETWEEN_CALLS)
            continue
        connection.sendall(greeting)
        line = _Line(connection)
        line.receive()
        return line
