"""What a rank and the scribe say to each other. Timelines are numbered from 1, in the order of their starts."""

import enum
import struct
from typing import NamedTuple

DOOR_NAME = "timeline"
_HEADER = struct.Struct("!BII")


class Word(enum.IntEnum):
    EVENTS = enum.auto()
    CLOCK = enum.auto()  # The scribe answers with its own.
    START = enum.auto()  # From rank 0, with a `Plan`. The scribe passes it on to all, as it does the next.
    STOP = enum.auto()
    DONE = enum.auto()  # A rank has obeyed. To rank 0: all have, or else the reason that none was asked to.
    FAILED = enum.auto()  # The file takes no more.
    GOODBYE = enum.auto()  # The scribe answers once it has written all that came before.


class Plan(NamedTuple):
    path: str
    marks_cycles: bool
    is_continued: bool = False
    is_launchers: bool = False  # The launcher writes the file, on its own machine.


class Frame(NamedTuple):
    word: Word
    number: int = 0
    body: bytes = b""

    def pack(self) -> bytes:
        return _HEADER.pack(self.word, self.number, len(self.body)) + self.body


def take_frames(buffer: bytearray) -> list[Frame]:
    """Those that are whole."""
    frames = []
    while len(buffer) >= _HEADER.size:
        word, number, length = _HEADER.unpack_from(buffer)
        if len(buffer) < (end := _HEADER.size + length):
            break
        frames.append(Frame(Word(word), number, bytes(buffer[_HEADER.size : end])))
        del buffer[:end]
    return frames
