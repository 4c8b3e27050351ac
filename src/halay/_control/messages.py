"""Control messages: length-limited JSON objects, signed with the job's secret."""

import hmac
import json
import os
import socket
import struct
from typing import Any

# The longest seat fits into this, and this into a Unix socket's usual buffer.
MAX_BYTES = 192 * 1024
_SIGNATURE_BYTES = 32
_LENGTH_BYTES = 4

Message = dict[str, Any]


class BadMessageError(ValueError):
    """The bytes are not a message of this job."""


def new_secret() -> str:
    return os.urandom(32).hex()


def seal(message: Message, secret: str) -> bytes:
    body = json.dumps(message, separators=(",", ":")).encode()
    return _sign(body, secret) + body


def unseal(packet: bytes, secret: str) -> Message:
    if len(packet) > MAX_BYTES:
        raise BadMessageError(f"a control message is longer than {MAX_BYTES} bytes")
    signature, body = packet[:_SIGNATURE_BYTES], packet[_SIGNATURE_BYTES:]
    if not hmac.compare_digest(signature, _sign(body, secret)):
        raise BadMessageError("a control message is not signed with this job's secret")
    try:
        message = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise BadMessageError("a control message is not JSON") from error
    if not isinstance(message, dict):
        raise BadMessageError("a control message is not a JSON object")
    return message


def _sign(body: bytes, secret: str) -> bytes:
    return hmac.digest(os.fsencode(secret), body, "sha256")  # A user's HALAY_SECRET may hold any bytes.


def frame(message: Message, secret: str) -> bytes:
    """A message for a byte stream."""
    packet = seal(message, secret)
    return len(packet).to_bytes(_LENGTH_BYTES) + packet


class StreamReader:
    """Reads one message from a stream, in as many calls as it takes, and no byte beyond it."""

    def __init__(self) -> None:
        self._data = b""

    def read(self, connection: socket.socket, secret: str) -> Message | None:
        self._data += _receive_some(connection, self._length() - len(self._data))
        if len(self._data) < self._length():
            return None
        return unseal(self._data[_LENGTH_BYTES:], secret)

    def _length(self) -> int:
        length = int.from_bytes(self._data[:_LENGTH_BYTES]) if len(self._data) >= _LENGTH_BYTES else 0
        if length > MAX_BYTES:
            raise BadMessageError(f"a control message is longer than {MAX_BYTES} bytes")
        return _LENGTH_BYTES + length


def receive_exactly(connection: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        data += _receive_some(connection, count - len(data))
    return data


def _receive_some(connection: socket.socket, most: int) -> bytes:
    if data := connection.recv(most):
        return data
    raise ConnectionResetError("the connection was closed")


def is_same_user(connection: socket.socket) -> bool:
    return _peer_credentials(connection)[1] == os.geteuid()


def peer_process(connection: socket.socket) -> int:
    """0 if it lies outside this process's namespace."""
    return _peer_credentials(connection)[0]


def _peer_credentials(connection: socket.socket) -> tuple[int, ...]:
    credentials = struct.Struct("iII")
    return credentials.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))
