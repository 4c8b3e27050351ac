"""The frames that the launcher and an agent exchange, over a byte stream that only they hold."""

import enum
import json
import os
import struct
from typing import Any, NamedTuple

CHUNK_BYTES = 64 * 1024
# The output that an agent may send to a switchboard before it gets credit for more.
WINDOW_BYTES = 256 * 1024
# The rank under which mpirun's own words are shown.
MPIRUN = -1
_LONGEST_BYTES = 256 * 1024 * 1024
_HEADER = struct.Struct("!BII")
# Slurm passes a task's output on only when a line is whole.
_TRAILER = b"\n"


class Kind(enum.IntEnum):
    # To the agent.
    CALL = enum.auto()  # A piece of the pickled call. All pieces come before ORDER.
    ORDER = enum.auto()
    START = enum.auto()  # To a switchboard it holds the route, and from one the master.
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
    NOTICE = enum.auto()
    # Between a switchboard and its agents.
    BEAT = enum.auto()
    READY = enum.auto()  # The order can be carried out on this host.
    PROBE = enum.auto()  # Try these hosts' addresses.
    FOUND = enum.auto()  # Which of them answered. To the launcher, after a check of the hosts: their sites.
    CREDIT = enum.auto()
    STDIN = enum.auto()  # An empty one ends the input.
    MORE_INPUT = enum.auto()
    HUB = enum.auto()  # A message between a rank in init() and the hub.
    FAILED = enum.auto()  # A rank or a host has failed, somewhere.
    SUSPECT = enum.auto()  # A failed rank had lost this one, which may be on its way out.
    FROZEN = enum.auto()  # This rank is, so the calls that need it must fail.
    ASK = enum.auto()  # What are the ranks doing? An agent asks about all, and is asked about its own.
    ACCOUNTS = enum.auto()
    # To the agent of an elastic job, in whose frames a worker's number stands for the rank.
    SPAWN = enum.auto()
    DROP = enum.auto()
    # To the launcher: a rank's stream for the timeline and for --profile.
    TIMING = enum.auto()


OUTPUT_KINDS = (Kind.STDOUT, Kind.STDERR, Kind.RESULT, Kind.TIMING)


class Frame(NamedTuple):
    kind: Kind
    rank: int
    body: bytes

    def fields(self) -> Any:
        return json.loads(self.body)


def pack(kind: Kind, rank: int = 0, body: bytes = b"") -> bytes:
    return _HEADER.pack(kind, rank, len(body)) + body + _TRAILER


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
        """The frames that are now whole. It raises ValueError for bytes that are no frame."""
        self._buffer += data
        frames = []
        while len(self._buffer) >= _HEADER.size:
            number, rank, length = _HEADER.unpack_from(self._buffer)
            kind, end = Kind(number), _HEADER.size + length
            if length > _LONGEST_BYTES or self._buffer[end : end + 1] not in (b"", _TRAILER):
                raise ValueError("the bytes are not a frame")
            if len(self._buffer) <= end:
                break
            frames.append(Frame(kind, rank, bytes(self._buffer[_HEADER.size : end])))
            del self._buffer[: end + 1]
        return frames
