"""Merging the output of many ranks into one stream of prefixed lines. Bytes in, bytes out, and no I/O."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, field

_PIECE = re.compile(rb"([^\r\n]*)(\r\n|\r|\n|\Z)")
# A rank that never ends its line must not use up the launcher's memory.
LONGEST_LINE_BYTES = 64 * 1024 * 1024
_ERASE_ROW = b"\r\x1b[K"
_BAR_TURN_SECONDS = 1.0


@dataclass(eq=False)
class _Line:
    """The line that one source is in the middle of."""

    prefix: bytes = b""
    text: bytearray = field(default_factory=bytearray)
    written: int = 0  # How much of the text has gone out.
    is_bar: bool = False  # The line has had a carriage return, so it is being redrawn.
    returned: bool = False  # On a screen: the next text replaces this text.


def _pieces(data: bytes) -> list[tuple[bytes, bytes]]:
    """Runs of text, each with the line ending or carriage return after it. The last may have none."""
    return [(text, end) for text, end in _PIECE.findall(data) if text or end]


class Log:
    """For files and pipes. A line goes out when it is whole, and a progress bar whenever it is redrawn."""

    def __init__(self) -> None:
        self._lines: dict[Hashable, _Line] = {}
        self._open: _Line | None = None  # The bar that the output so far ends in.

    def feed(self, source: Hashable, prefix: bytes, data: bytes, now: float = 0.0) -> bytes:
        """What to write for `data` from `source`. Empty data ends the source."""
        line = self._lines.setdefault(source, _Line())
        line.prefix = prefix
        if not data:
            return self._write(line, b"\n") if line.text or line.is_bar else b""
        output = []
        for text, end in _pieces(data):
            line.text += text
            if not end and len(line.text) > LONGEST_LINE_BYTES:
                end = b"\n"
            if end or line.is_bar:
                output.append(self._write(line, end))
        return b"".join(output)

    def _write(self, line: _Line, end: bytes) -> bytes:
        ends_line = end.endswith(b"\n")
        if self._open is line:
            needs_prefix = not line.written and (line.text or not ends_line)
            output = (line.prefix if needs_prefix else b"") + line.text[line.written :] + end
        elif line.is_bar and line.written == len(line.text):
            output = b""  # Another source has interrupted this bar, and ended its line for it.
        else:
            output = (b"\n" if self._open else b"") + line.prefix + line.text + end
        if output:
            self._open = None if ends_line else line
        if end:
            line.text.clear()
            line.is_bar = not ends_line
        line.written = len(line.text)
        return output


class Screen:
    """For terminals. The last row shows one unfinished line, and finished lines scroll by above it."""

    def __init__(self, columns: int) -> None:
        self._columns = columns
        self._lines: dict[Hashable, _Line] = {}
        self._shown: _Line | None = None
        self._bar: _Line | None = None  # Bars that redraw together would flicker, so one keeps the row.
        self._bar_drawn_at = 0.0

    def feed(self, source: Hashable, prefix: bytes, data: bytes, now: float = 0.0) -> bytes:
        line = self._lines.setdefault(source, _Line())
        if not data and line.text:
            data = b"\n"
        output = []
        for text, end in _pieces(data):
            if line.returned and text:
                line.text.clear()
                line.written, line.returned = 0, False
            if not line.text:
                line.prefix = prefix
            line.text += text
            if end.endswith(b"\n") or len(line.text) > LONGEST_LINE_BYTES:
                output += [self._draw(line), b"\n"]
                self._shown = None
                line.text.clear()
                line.is_bar = line.returned = False
                continue
            if end:
                line.is_bar = line.returned = True
            if line.text and self._may_take_row(line, now):
                output.append(self._draw(line))
        if not line.text and not line.is_bar:  # The search below must not grow with the number of ranks.
            del self._lines[source]
        if self._shown is None:
            for other in (self._bar, *self._lines.values()):
                if other and other.text and self._fits(other):
                    output.append(self._draw(other))
                    break
        return b"".join(output)

    def _may_take_row(self, line: _Line, now: float) -> bool:
        if line.is_bar:
            rival = self._bar is not None and self._bar is not line and self._bar.is_bar
            if rival and now - self._bar_drawn_at < _BAR_TURN_SECONDS:
                return False
            self._bar, self._bar_drawn_at = line, now
        # Two long lines that took turns would each be written again from the start.
        return self._shown in (None, line) or self._fits(line)

    def _draw(self, line: _Line) -> bytes:
        if self._shown is line and line.written:
            output = bytes(line.text[line.written :])
        elif self._shown is None:
            output = line.prefix + line.text
        else:
            # Erasing reaches only the last row of a line that has wrapped.
            erasable = self._shown is line or self._fits(self._shown)
            output = (_ERASE_ROW if erasable else b"\n") + line.prefix + line.text
        self._shown, line.written = line, len(line.text)
        return output

    def _fits(self, line: _Line) -> bool:
        room = self._columns - len(line.prefix)
        return len(line.text) <= 4 * room and len(line.text.decode(errors="replace")) <= room
