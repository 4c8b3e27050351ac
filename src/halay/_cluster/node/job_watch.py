"""`job_watch.py FOLDER` notes in FOLDER/watch.json what a job's ranks do and how fast it goes, until its input ends.

It is a process apart from the job's keeper, so that nothing which goes wrong here can harm the job.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import select
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, BinaryIO

# Each sample starts a `halay status`, so a long job is sampled less often.
_SAMPLE_SECONDS = (1.0, 5.0)
_LOG_BYTES = 256 << 10
_LINE_BYTES = 1000
_MOST_POINTS = 600
_RANK_FIELDS = ("rank", "host", "state", "operation", "waiting_share")
_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_THINGS = r"(?P<unit>samples|examples|images|img|tokens|steps|(?<![a-z])it)"
_A_SECOND = r"(?:/s(?:ec(?:ond)?)?|[ _]?per[ _]?sec(?:ond)?)\b"
_NUMBER = r"(?P<number>(?:\d{1,3}(?:,\d{3}){1,5}(?!\d)|\d{1,18})(?:\.\d+)?(?:e[+-]?\d{1,2})?)(?P<scale>(?-i:[kKM])\b)?"
_SCALES = {"k": 1e3, "K": 1e3, "M": 1e6}
_RATES = (
    # As in "Img/sec per CPU: 52.1" and "CurrSamplesPerSec=52.1".
    re.compile(rf"(?<!Avg){_THINGS}{_A_SECOND}(?:(?: per |/)[a-z]+)?['\"]? ?[:=] *{_NUMBER}", re.I),
    re.compile(rf"(?<![\w.]){_NUMBER} ?{_THINGS}{_A_SECOND}", re.I),
    # What tqdm shows below one step a second.
    re.compile(rf"(?<![\w.]){_NUMBER} ?(?P<inverse>s)/(?P<unit>it)\b"),
)


def find_rate(line: str) -> tuple[str, float] | None:
    """Its unit and its number."""
    line = _ESCAPE.sub("", line)
    for pattern in _RATES:
        if match := pattern.search(line):
            rate = float(match["number"].replace(",", "")) * _SCALES.get(match["scale"], 1)
            if "inverse" not in pattern.groupindex:
                return f"{match['unit'].lower()}/s", rate
            return ("it/s", 1 / rate) if rate else None
    return None


class Series:
    """In a long job a point is the mean of two samples, then of four, and so on."""

    def __init__(self, unit: str = "") -> None:
        self.unit = unit
        self.points: list[tuple[float, float]] = []
        self._samples: list[float] = []
        self._stride = 1

    def add(self, seconds: float, rate: float) -> None:
        self._samples += [rate] * math.isfinite(rate)
        if len(self._samples) == self._stride:
            self.points.append((round(seconds, 1), _mean(self._samples)))
            self._samples = []
        if len(self.points) == _MOST_POINTS:
            pairs = [self.points[index : index + 2] for index in range(0, _MOST_POINTS, 2)]
            self.points = [(later[0], _mean([earlier[1], later[1]])) for earlier, later in pairs]
            self._stride *= 2


class Watch:
    def __init__(self, log: BinaryIO) -> None:
        self._ranks: list[dict[str, Any]] = []
        self._printed, self._collectives = Series(), Series("collectives/s")
        self._log, self._unfinished = log, b""
        self._counts: dict[tuple[str, int], int] = {}
        self._counted_at = 0.0

    def read_log(self, seconds: float, is_last: bool = False) -> None:
        """The first unit that the script prints is the one that is followed. Of several rates, their mean counts."""
        newest = os.fstat(self._log.fileno()).st_size - _LOG_BYTES
        if skips := newest > self._log.tell():
            self._log.seek(newest)
        *lines, rest = re.split(rb"[\r\n]", self._unfinished + self._log.read(_LOG_BYTES) + b"\n" * is_last)
        self._unfinished = rest[:_LINE_BYTES]
        rates = []
        for line in lines[skips:]:  # After a jump the first is cut, perhaps within its number.
            if found := find_rate(line[:_LINE_BYTES].decode(errors="replace")):
                self._printed.unit = self._printed.unit or found[0]
                rates += [found[1]] * (found[0] == self._printed.unit)
        if rates:
            self._printed.add(seconds, _mean(rates))

    def note_ranks(self, seconds: float, ranks: list[dict[str, Any]]) -> None:
        self._ranks = [{field: rank.get(field) for field in _RANK_FIELDS} for rank in ranks]
        counts = {(rank["host"], rank["pid"]): rank["collectives"] for rank in ranks if rank.get("collectives")}
        if made := [count - self._counts[key] for key, count in counts.items() if count >= self._counts.get(key, 1e99)]:
            self._collectives.add(seconds, max(made) / (seconds - self._counted_at))
        self._counts, self._counted_at = counts, seconds

    def fields(self) -> dict[str, Any]:
        series = [each for each in (self._printed, self._collectives) if each.points]
        return {"ranks": self._ranks, "throughput": [{"unit": each.unit, "points": each.points} for each in series]}


def _mean(numbers: list[float]) -> float:
    return float(f"{sum(numbers) / len(numbers):.5g}")


def ask_ranks() -> list[dict[str, Any]]:
    """Those of the job that this session has launched, or else of one in this cluster with another launcher."""
    try:
        answer = subprocess.run(["halay", "status", "--json"], capture_output=True, timeout=15).stdout
        jobs = json.loads(answer)["jobs"]
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return []
    nodes = re.compile(rf"{os.uname().nodename.rpartition('-')[0]}-\d+")
    ranks: list[dict[str, Any]] = []
    for job in jobs:
        if job["launcher"] is None:
            ranks = [rank for rank in job["ranks"] if nodes.fullmatch(rank["host"])] or ranks
        elif job["launcher"]["host"] == os.uname().nodename:
            with contextlib.suppress(OSError):
                if os.getsid(job["launcher"]["pid"]) == os.getsid(0):
                    return list(job["ranks"])
    return ranks


def main(folder: Path) -> None:
    began, seconds, is_last = time.monotonic(), 0.0, False
    with open(folder / "log", "rb") as log:
        watch = Watch(log)
        while not is_last:
            pause = min(max(_SAMPLE_SECONDS[0], seconds / 30), _SAMPLE_SECONDS[1])
            is_last = bool(select.select([sys.stdin], [], [], pause)[0])
            ranks = [] if is_last else ask_ranks()
            seconds = time.monotonic() - began
            watch.note_ranks(seconds, ranks)
            watch.read_log(seconds, is_last)
            with contextlib.suppress(OSError):  # A full disk is the job's to report.
                (folder / "watch.draft").write_text(json.dumps({"seconds": seconds, **watch.fields()}))
                os.replace(folder / "watch.draft", folder / "watch.json")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
