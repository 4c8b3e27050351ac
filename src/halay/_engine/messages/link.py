"""A connection that carries one member's messages to another, and that one's answers back."""

import contextlib
import functools
import hashlib
import socket
import struct
from typing import NamedTuple

from halay import _native
from halay._transport.interface import Cause

_DTYPE_BYTES = 32
# The head of a message: the number of elements, their size in bytes, their dtype, the tag, and how many answers its
# sender had got. That of an answer has the receive's first three, and for the tag the nanoseconds that a recorded
# receive took. A negative number is a `Cause`, and says goodbye.
HEAD = struct.Struct(f"<qQ{_DTYPE_BYTES}sqQ")


class Link(NamedTuple):
    member: int  # At the other end.
    is_outgoing: bool
    is_local: bool
    connection: socket.socket
    pipe: _native.Pipe

    def close(self) -> None:
        self.pipe.stop()
        self.connection.close()


def say_goodbye(connection: socket.socket, is_local: bool, cause: Cause) -> None:
    """Between hosts, only between two frames."""
    with contextlib.suppress(OSError):
        words = bytes([cause]) if is_local else HEAD.pack(-cause, 0, b"", 0, 0)
        connection.send(words, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


@functools.lru_cache(64)
def pack_dtype(name: str) -> bytes:
    """The name of a NumPy record may be of any length."""
    text = name.encode()
    if len(text) > _DTYPE_BYTES:
        text = b"%b...%b" % (text[: _DTYPE_BYTES - 15], hashlib.sha256(text).hexdigest()[:12].encode())
    return text.ljust(_DTYPE_BYTES, b"\0")


def unpack_dtype(packed: bytes) -> str:
    return packed.rstrip(b"\0").decode(errors="replace")
