"""Taking mpirun's merged output apart again, and passing a call through its input. There is no I/O here."""

import base64
import re
from collections.abc import Iterator

from halay._launch.link import MPIRUN, Frame, Kind, pack

# A result of `halay.run` has no other way back than a rank's output. It is in base64, and ends with the line.
RESULT_MARK = b"\x1ehalay-result:"
# MPICH gives up if its input gets ahead of rank 0 by more than a pipe holds. So an empty result asks for each piece.
CALL_PIECE_BYTES = 32 * 1024
# mpirun puts a tag before each line, and before each piece of a line that it got separately.
_TAG = re.compile(rb"\[\d+,(\d{1,9})\]<std(?:out|err|diag)>:")
_UNFINISHED_TAG = re.compile(rb"\[(\d+(,(\d+(\](<[a-z]{0,7}>?)?)?)?)?)?\Z")
_LONGEST_TAG = 40


def call_as_input(call: bytes) -> Iterator[bytes]:
    """Frames of whole pieces, and then the end. A pickle may have anything after it."""
    for start in range(0, len(call), CALL_PIECE_BYTES):
        yield pack(Kind.STDIN, 0, call[start : start + CALL_PIECE_BYTES].ljust(CALL_PIECE_BYTES))
    yield pack(Kind.STDIN)


class MpiOutput:
    """One of mpirun's two streams."""

    def __init__(self, kind: Kind, size: int) -> None:
        self._kind = kind
        self._size = size
        self._held = b""
        self._speaker = MPIRUN
        self._held_of: dict[int, bytes] = {}
        self._results: dict[int, bytearray] = {}

    def feed(self, data: bytes) -> list[Frame]:
        """Empty data ends the stream."""
        text, self._held = self._held + data, b""
        if data and (unfinished := _UNFINISHED_TAG.search(text, max(0, len(text) - _LONGEST_TAG))):
            text, self._held = text[: unfinished.start()], unfinished[0]
        first, *rest = _TAG.split(text)
        frames = self._take(first)
        for rank, piece in zip(rest[::2], rest[1::2], strict=True):
            self._speaker = int(rank) if int(rank) < self._size else MPIRUN
            frames += self._take(piece)
        if not data:
            frames += [Frame(self._kind, rank, held) for rank, held in self._held_of.items() if held]
            frames += [Frame(self._kind, rank, b"") for rank in self._held_of]
        return frames

    def _take(self, piece: bytes) -> list[Frame]:
        line, newline, untagged = piece.partition(b"\n")
        frames = self._sort(self._speaker, line + newline) if piece else []
        if newline:
            self._speaker = MPIRUN
        return frames + (self._sort(MPIRUN, untagged) if untagged else [])

    def _as_result(self, rank: int, line: bytes) -> Frame:
        try:
            return Frame(Kind.RESULT, rank, base64.b64decode(line))
        except ValueError:  # The rank's own output has got into it.
            return Frame(self._kind, rank, line)

    def _sort(self, rank: int, data: bytes) -> list[Frame]:
        if rank in self._results:
            self._results[rank] += data
            return [self._as_result(rank, bytes(self._results.pop(rank)))] if data.endswith(b"\n") else []
        text, mark, result = (self._held_of.get(rank, b"") + data).partition(RESULT_MARK)
        start = text.rfind(RESULT_MARK[:1])
        cut = start if not mark and start >= 0 and RESULT_MARK.startswith(text[start:]) else len(text)
        self._held_of[rank] = text[cut:]
        frames = [Frame(self._kind, rank, text[:cut])] if cut else []
        if mark:
            self._results[rank] = bytearray()
            frames += self._sort(rank, result)
        return frames
