"""One rank's part of a timeline, as lines of Chrome's trace format. It does no I/O.

Each slice has one event for its beginning and one for its end, so a call that never ends is in the file too.
"""

import heapq
import json
from typing import NamedTuple

from halay._request import Label
from halay._timing.contents import Contents, shorten

# Beyond this much that the scribe has yet to take, calls are left out.
MAX_CHARACTERS = 16 * 2**20
_ERROR_CHARACTERS = 500


class Identity(NamedTuple):
    """A rank's process in the trace."""

    number: int
    title: str
    arrival: str  # Its place in this job or generation.


class Trace:
    """Times are those of `time.monotonic()`. Calls that overlap go into different lanes, as slices must nest."""

    def __init__(self, number: int, identity: Identity, marks_cycles: bool, shift: float, now: float) -> None:
        self.number = number
        self.marks_cycles = marks_cycles
        self.shift = shift  # From this host's clock to the timeline's.
        self.closes_at: float | None = None  # With it, no call is added, and the open ones have until then.
        self.has_ended_a_call = False
        self._process = identity.number
        self._lines: list[str] = []
        self._characters = self._dropped = 0
        self._free: list[int] = []
        self._latest = [0.0]  # By lane. The first is for marks.
        self._add(process_event(identity.number, "process_name", name=identity.title))
        self._add(process_event(identity.number, "process_sort_index", sort_index=identity.number))
        self._name_lane(0, "marks")
        self.mark(identity.arrival, now)

    @property
    def has_open_calls(self) -> bool:
        return len(self._free) < len(self._latest) - 1

    def begin(self, contents: Contents, label: Label | None, process_set: str, now: float) -> int:
        """The call's lane, or 0 if it is left out. `process_set` is in JSON."""
        if self.closes_at is not None:
            return 0
        if self._characters > MAX_CHARACTERS:
            self._dropped += 1
            return 0
        if not self._free:
            self._free.append(len(self._latest))
            self._latest.append(0.0)
            self._name_lane(self._free[0], "calls")
        lane = heapq.heappop(self._free)
        name, number = contents.function, f',"number":{label}' if isinstance(label, int) else ""
        if isinstance(label, str):
            name = shorten(label) if contents.kind == "agreement" else f"{name}.{shorten(label)}"
        place, arguments = self._place(lane, now), f'{contents.arguments},"set":{process_set}{number}'
        self._add(f'{{"ph":"B",{place},"name":{_quote(name)},"cat":"call","args":{{{arguments}}}}}')
        self._add(f'{{"ph":"B",{place},"name":"NEGOTIATE_{contents.kind.upper()}","cat":"waiting"}}')
        return lane

    def move(self, lane: int, contents: Contents, now: float) -> None:
        place, name = self._place(lane, now), contents.kind.upper()
        self._add(f'{{"ph":"E",{place}}}')
        self._add(f'{{"ph":"B",{place},"name":"{name}","cat":"moving","args":{{"bytes":{contents.size}}}}}')

    def end(self, lane: int, error: str, now: float) -> None:
        place = self._place(lane, now)
        arguments = f',"args":{{"error":{json.dumps(error[:_ERROR_CHARACTERS])}}}' if error else ""
        self._add(f'{{"ph":"E",{place}}}')
        self._add(f'{{"ph":"E",{place}{arguments}}}')
        heapq.heappush(self._free, lane)
        self.has_ended_a_call = True

    def mark_cycle(self, now: float) -> None:
        """Without an open call, the round belongs to one that began before this trace did."""
        if self.marks_cycles and self.has_open_calls and self.closes_at is None and self._characters <= MAX_CHARACTERS:
            self.mark("CYCLE_START", now)

    def mark(self, text: str, now: float) -> None:
        self._add(f'{{"ph":"i",{self._place(0, now)},"name":{_quote(text)},"s":"t"}}')

    def take(self, now: float) -> list[str]:
        if self._dropped:
            self.mark(f"{self._dropped} calls were left out, as the file could not keep up", now)
        lines, self._lines, self._characters, self._dropped = self._lines, [], 0, 0
        return lines

    def _place(self, lane: int, now: float) -> str:
        # A correction of the clock must not turn a lane's time back.
        time = self._latest[lane] = max(self._latest[lane], now + self.shift)
        return f'"pid":{self._process},"tid":{lane + 1},"ts":{time * 1e6:.3f}'

    def _name_lane(self, lane: int, name: str) -> None:
        self._add(process_event(self._process, "thread_name", lane + 1, name=name))

    def _add(self, line: str) -> None:
        self._lines.append(line)
        self._characters += len(line)


def process_event(process: int, kind: str, thread: int = 1, /, **arguments: object) -> str:
    event = {"ph": "M", "pid": process, "tid": thread, "name": kind, "args": arguments}
    return json.dumps(event, separators=(",", ":"))


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
