"""The frames that the launcher and an agent exchange, over a byte stream that only they hold."""

import enum
import json
import os
import struct
from typing import Any, NamedTuple

CHUNK_BYTES = 64 * 1024
_HEADER = struct.Struct("!BII")


class Kind(enum.IntEnum):
    # To the agent.
    CALL = enum.auto()  # A piece of the pickled call. All pieces come before START.
    START = enum.auto()
    STOP = enum.auto()  # Pass a signal on, and kill what is left after a time.
    SIGNAL = enum.auto()  # Only pass it on.
    # To the launcher. An empty frame ends a rank's stream.
    STDOUT = enum.auto()
    STDERR = enum.auto()
    RESULT = enum.auto()
    STARTED = enum.auto()
    EXITED = enum.auto()
    ABORTED = enum.auto()  # The job ends for a reason that is no rank's failure.
    FINISHED = enum.auto()  # Every process has ended, or is named here as one that would not.


class Frame(NamedTuple):
    kind: Kind
    rank: int
    body: bytes

    def fields(self) -> Any:
        return json.loads(self.body)


def pack(kind: Kind, rank: int, body: bytes) -> bytes:
    return _HEADER.pack(kind, rank, len(body)) + body


def pack_fields(kind: Kind, rank: int = 0, /, **fields: object) -> bytes:
    return pack(kind, rank, json.dumps(fields).encode())


def to_wire(text: str) -> str:
    """An argument or variable with one character for each byte, so that the locales don't matter."""
    return os.fsencode(text).decode("latin-1")


def from_wire(text: str) -> str:
    return os.fsdecode(text.encode("latin-1"))


class FrameReader:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Frame]:
        self._buffer += data
        frames = []
        while len(self._buffer) >= _HEADER.size:
            kind, rank, length = _HEADER.unpack_from(self._buffer)
            end = _HEADER.size + length
            if len(self._buffer) < end:
                break
            frames.append(Frame(Kind(kind), rank, bytes(self._buffer[_HEADER.size : end])))
            del self._buffer[:end]
        return frames
