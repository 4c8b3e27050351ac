"""`job.py start`, `stop` or `show OFFSET` manages the launcher node's job, and prints JSON.

`start` reads a shell command, and leaves a keeper behind, which holds a lock for as long as the job runs. The keeper
notes what the ranks are doing and how fast the job goes.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, BinaryIO

FOLDER = Path(os.path.expanduser("~/.halay-job"))
_SAMPLE_SECONDS = 2.0
_LOG_BYTES = 256 << 10
_MOST_POINTS = 600
_RANK_FIELDS = ("rank", "host", "state", "operation", "waiting_share")
_THINGS = r"(?P<unit>samples|examples|images|img|tokens|steps|it)"
_NUMBER = r"(?P<rate>\d[\d,]{0,20}(?:\.\d+)?(?:e[+-]?\d{1,2})?)"
_RATES = (
    # As in "Img/sec per CPU: 52.1", "CurrSamplesPerSec=52.1" and "52.1 samples/s".
    re.compile(rf"(?<!Avg){_THINGS}(?:/s(?:ec)?|[ _]?per[ _]?sec(?:ond)?)\b[^:=\d]{{0,20}}[:=] *{_NUMBER}", re.I),
    re.compile(rf"{_NUMBER} ?{_THINGS}(?:/s(?:ec)?| per second)\b", re.I),
)


class Series:
    """A long job keeps every second point, then every fourth, and so on."""

    def __init__(self, unit: str = "") -> None:
        self.unit = unit
        self.points: list[tuple[float, float]] = []
        self._offered, self._stride = 0, 1

    def add(self, seconds: float, rate: float) -> None:
        self._offered += 1
        if self._offered % self._stride == 0 and math.isfinite(rate):
            self.points.append((round(seconds, 1), float(f"{rate:.5g}")))
        if len(self.points) > _MOST_POINTS:
            self.points, self._stride = self.points[::2], self._stride * 2


class Watch:
    def __init__(self, log: BinaryIO) -> None:
        self.ranks: list[dict[str, Any]] = []
        self.printed, self.collectives = Series(), Series("collectives/s")
        self._log, self._unfinished = log, b""
        self._counts: dict[object, int] = {}
        self._counted_at = 0.0

    def read_log(self, seconds: float) -> None:
        """The first unit that the script prints is the one that is followed. Of several rates, their mean counts."""
        self._log.seek(max(self._log.tell(), os.fstat(self._log.fileno()).st_size - _LOG_BYTES))
        *lines, self._unfinished = re.split(rb"[\r\n]", self._unfinished[-1000:] + self._log.read(_LOG_BYTES))
        rates = []
        for line in lines:
            text = line[:1000].decode(errors="replace")
            if match := _RATES[0].search(text) or _RATES[1].search(text):
                unit = f"{match['unit'].lower()}/s"
                self.printed.unit = self.printed.unit or unit
                rates += [float(match["rate"].replace(",", ""))] * (unit == self.printed.unit)
        if rates:
            self.printed.add(seconds, sum(rates) / len(rates))

    def note_ranks(self, seconds: float, ranks: list[dict[str, Any]]) -> None:
        self.ranks = [{field: rank[field] for field in _RANK_FIELDS} for rank in ranks]
        counts = {(rank["host"], rank["pid"]): rank["collectives"] for rank in ranks if rank.get("collectives")}
        if made := [count - self._counts[key] for key, count in counts.items() if key in self._counts]:
            self.collectives.add(seconds, max(made) / (seconds - self._counted_at))
        self._counts, self._counted_at = dict(counts.items()), seconds

    def fields(self) -> dict[str, Any]:
        series = [each for each in (self.printed, self.collectives) if each.points]
        return {"ranks": self.ranks, "throughput": [{"unit": each.unit, "points": each.points} for each in series]}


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


def save(record: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):  # A full disk is the job's to report.
        (FOLDER / "draft").write_text(json.dumps(record))
        os.replace(FOLDER / "draft", FOLDER / "job.json")


def keep(record: dict[str, Any], started: int) -> None:
    """`started` is closed once the job can be shown and stopped."""
    tether = [sys.executable, str(Path(__file__).with_name("tether.py")), os.environ["SHELL"], "-c", record["command"]]
    with open(FOLDER / "log", "ab") as output, open(FOLDER / "log", "rb") as log:
        job = subprocess.Popen(tether, stdout=output, stderr=output, env={"PYTHONUNBUFFERED": "1", **os.environ})

        def pass_on(*_: object) -> None:
            record["state"] = "Stopping"
            job.terminate()

        signal.signal(signal.SIGTERM, pass_on)
        watch, began = Watch(log), time.monotonic()
        record["keeper"] = os.getpid()
        save(record)
        os.close(started)
        while job.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(_SAMPLE_SECONDS)
            ranks = ask_ranks() if job.returncode is None else []
            record["seconds"] = seconds = time.monotonic() - began
            watch.note_ranks(seconds, ranks)
            watch.read_log(seconds)
            record.update(watch.fields())
            save(record)
    state = "Stopped" if record["state"] == "Stopping" else "Failed" if job.returncode else "Succeeded"
    save({**record, "state": state, "exit_code": job.returncode})


def read_record() -> dict[str, Any] | None:
    """The lock comes first: a keeper's last record is there when it lets go."""
    try:
        with open(FOLDER / "keeper.lock") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                is_kept = False
            except BlockingIOError:
                is_kept = True
        record: dict[str, Any] = json.loads((FOLDER / "job.json").read_text())
    except FileNotFoundError:
        return None
    if record["exit_code"] is None and not is_kept:
        record.update(state="Lost", ranks=[])
    elif record["state"] == "Running" and (FOLDER / "stopping").exists():
        record["state"] = "Stopping"
    return record


def start() -> dict[str, Any]:
    if (earlier := read_record()) and earlier["state"] in ("Running", "Stopping"):
        return {"refusal": "A job is running in this cluster. Stop it first, or wait for its end."}
    command = sys.stdin.buffer.read().decode()
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    record = {"id": os.urandom(8).hex(), "command": command, "state": "Running", "exit_code": None, "seconds": 0.0}
    waiting, started = os.pipe()
    if not os.fork():
        os.setsid()
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in range(3):
            os.dup2(nothing, descriptor)
        with open(FOLDER / "keeper.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            keep({**record, "ranks": [], "throughput": []}, started)
        os._exit(0)
    os.close(started)
    os.read(waiting, 1)
    if read_record() is None:
        sys.exit(f"The job did not start. Check that there is room in {FOLDER.parent}.")
    return {}


def stop() -> dict[str, Any]:
    record = read_record()
    if record is None or record["state"] not in ("Running", "Stopping"):
        return {"refusal": "No job is running in this cluster."}
    with contextlib.suppress(OSError):
        os.kill(record["keeper"], signal.SIGTERM)
        (FOLDER / "stopping").touch()
    return {}


def show(offset: str) -> dict[str, Any]:
    if (record := read_record()) is None:
        return {"job": None}
    del record["keeper"]
    with open(FOLDER / "log", "rb") as log:
        size = os.fstat(log.fileno()).st_size
        first = log.seek(min(int(offset), size) if int(offset) >= 0 else max(0, size - _LOG_BYTES))
        data = log.read(min(_LOG_BYTES, size - first))
    if record["state"] in ("Running", "Stopping") or first + len(data) < size:
        data = _whole_characters(data)
    text = data.decode(errors="replace")
    return {"job": {**record, "log": text, "log_start": first, "log_end": first + len(data), "log_size": size}}


def _whole_characters(data: bytes) -> bytes:
    unfinished = re.search(rb"(?:[\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf4][\x80-\xbf]{0,2})\Z", data[-3:])
    return data[: -len(unfinished[0])] if unfinished else data


def main(action: str, *arguments: str) -> dict[str, Any]:
    # A lock of this kind is not inherited by the keeper.
    with open(FOLDER.with_suffix(".lock"), "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        return show(*arguments) if action == "show" else {"start": start, "stop": stop}[action]()


if __name__ == "__main__":
    print("\n" + json.dumps(main(*sys.argv[1:])))
