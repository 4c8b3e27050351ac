"""Reads a timeline as strictly as Perfetto does, and the summary of --profile."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Slice:
    name: str
    start: float  # In seconds.
    args: dict
    end: float | None = None
    phases: list["Slice"] = field(default_factory=list)

    @property
    def seconds(self):
        return self.end - self.start


class Timeline:
    """`calls` and `marks` are by the titles of the processes, without their hosts."""

    def __init__(self, path):
        self.text = Path(path).read_text()
        events = json.loads(self.text)
        self.titles = {each["pid"]: each["args"]["name"] for each in events if each.get("name") == "process_name"}
        names = {pid: re.sub(r" \(.*\)", "", title) for pid, title in self.titles.items()}
        self.calls, self.marks = ({name: [] for name in names.values()} for _ in range(2))
        stacks, latest = {}, {}
        for event in (each for each in events if each["ph"] != "M"):
            lane, process, time = (event["pid"], event["tid"]), names[event["pid"]], event["ts"] / 1e6
            assert time >= 0
            if event["ph"] == "i":
                self.marks[process].append(event["name"])
                continue
            assert time >= latest.get(lane, 0), event
            stack, latest[lane] = stacks.setdefault(lane, []), time
            if event["ph"] == "B":
                assert len(stack) == (event["cat"] != "call"), event
                (stack[0].phases if stack else self.calls[process]).append(new := Slice(event["name"], time, {}))
                stack.append(new)
            stack[-1].args |= event.get("args", {})
            if event["ph"] == "E":
                stack.pop().end = time

    def names(self, process):
        return [call.name for call in self.calls[process]]

    def call(self, process, name):
        (found,) = (call for call in self.calls[process] if call.name == name)
        return found


def is_unfinished(path, process, name):
    """For a file that is being written."""
    try:
        return Timeline(path).call(process, name).end is None
    except (OSError, ValueError, KeyError):
        return False


def profile_rows(output):
    """Computing, communicating, waiting and the time outside, by rank."""
    cell = r" +([\d.]+) +\d+%"
    found = re.findall(rf"^  (\d+) +\S+{cell * 3} +([\d.]+)$", output, re.MULTILINE)
    return {int(number): tuple(map(float, seconds)) for number, *seconds in found}
