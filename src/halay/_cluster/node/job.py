"""`job.py start`, `stop` or `show [OFFSET]` manages the launcher node's job, and prints it as JSON.

`start` reads a shell command, and leaves a keeper behind, which holds a lock for as long as the job runs.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

FOLDER = Path(os.path.expanduser("~/.halay-job"))
_FORMAT = 1  # Of the whole folder, which outlives a stop of the cluster and so an upgrade.
_LOG_BYTES = 256 << 10
_LAST_SAMPLE_SECONDS = 20
_ACTIVE = ("Running", "Stopping")
_UNFINISHED_CHARACTER = re.compile(rb"(?:[\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf4][\x80-\xbf]{0,2})\Z")


def save(record: dict[str, Any]) -> None:
    """Over a file that is there already and large enough, so that a job which has filled the disk still has an end."""
    with open(os.open(FOLDER / "job.draft", os.O_WRONLY | os.O_CREAT, 0o600), "w") as draft:
        draft.write(json.dumps(record))
        draft.truncate()
    os.replace(FOLDER / "job.draft", FOLDER / "job.json")


def keep(command: str, started: int) -> None:
    """`started` is closed once the job can be shown and stopped."""
    began = time.monotonic()
    record = {"format": _FORMAT, "id": os.urandom(8).hex(), "command": command, "keeper": os.getpid(), "began": began}
    save(record)
    (FOLDER / "job.draft").write_text(json.dumps(record) + " " * 200)
    with open(FOLDER / "log", "ab") as log:
        tether = _script("tether.py", os.environ["SHELL"], "-c", command)
        job = subprocess.Popen(tether, stdout=log, stderr=log, env={"PYTHONUNBUFFERED": "1", **os.environ})
    state = ""

    def pass_on(*_: object) -> None:
        nonlocal state
        if job.returncode is None:
            state = "Stopped"
            job.terminate()

    signal.signal(signal.SIGTERM, pass_on)
    watch = subprocess.Popen(_script("job_watch.py", str(FOLDER)), stdin=subprocess.PIPE)
    os.close(started)
    code = job.wait()
    seconds = time.monotonic() - began
    with contextlib.suppress(subprocess.TimeoutExpired):
        watch.communicate(timeout=_LAST_SAMPLE_SECONDS)
    watch.kill()
    state = state or ("Failed" if code else "Succeeded")
    save({**record, "end": {"state": state, "exit_code": code if code >= 0 else 128 - code, "seconds": seconds}})


def _script(name: str, *arguments: str) -> list[str]:
    return [sys.executable, str(Path(__file__).with_name(name)), *arguments]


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
    except (FileNotFoundError, ValueError):  # A machine that lost power may have left it empty.
        return None
    if (found := record.pop("format")) > _FORMAT:
        sys.exit(f"{FOLDER} has format {found}, and this Halay reads up to {_FORMAT}. Use a newer Halay.")
    record.update(exit_code=None, seconds=0.0, ranks=[], throughput=[])
    with contextlib.suppress(FileNotFoundError, ValueError):
        record.update(json.loads((FOLDER / "watch.json").read_text()))
    began = record.pop("began")
    if "end" in record:
        record.update(record.pop("end"), ranks=[])
    elif is_kept:
        record.update(state=_ACTIVE[(FOLDER / "stopping").exists()], seconds=time.monotonic() - began)
    else:
        record.update(state="Lost", ranks=[])
    return record


def start() -> dict[str, Any]:
    if (earlier := read_record()) and earlier["state"] in _ACTIVE:
        return {"refusal": "A job is running in this cluster. Stop it first, or wait for its end."}
    command = sys.stdin.buffer.read().decode()
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(exist_ok=True)
    waiting, started = os.pipe()
    if not os.fork():
        os.setsid()
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in range(3):
            os.dup2(nothing, descriptor)
        try:
            with open(FOLDER / "keeper.lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                keep(command, started)
        except OSError as error:
            os.write(started, str(error).encode(errors="replace"))
        finally:
            os._exit(0)
    os.close(started)
    if problem := os.read(waiting, 1000):
        shutil.rmtree(FOLDER, ignore_errors=True)
        sys.exit(f"The job did not start: {problem.decode(errors='replace')}. Check the room in {FOLDER.parent}.")
    return show()


def stop() -> dict[str, Any]:
    record = read_record()
    if record is None or record["state"] not in _ACTIVE:
        return {"refusal": "No job is running in this cluster."}
    with contextlib.suppress(OSError):
        os.kill(record["keeper"], signal.SIGTERM)
        (FOLDER / "stopping").touch()
    return show()


def show(offset: str = "") -> dict[str, Any]:
    if (record := read_record()) is None:
        return {"job": None}
    del record["keeper"]
    size, first, data = 0, 0, b""
    with contextlib.suppress(FileNotFoundError), open(FOLDER / "log", "rb") as log:
        size = os.fstat(log.fileno()).st_size
        first = log.seek(min(int(offset), size) if offset else max(0, size - _LOG_BYTES))
        data = log.read(min(_LOG_BYTES, size - first))
    end = first + len(data)
    # No character is cut in two: the next call gets all of it.
    if (record["state"] in _ACTIVE or end < size) and (unfinished := _UNFINISHED_CHARACTER.search(data[-3:])):
        data, end = data[: -len(unfinished[0])], end - len(unfinished[0])
    if first and not offset:
        data = re.sub(rb"\A[\x80-\xbf]{1,3}", b"", data)
    text = data.decode(errors="replace")
    return {"job": {**record, "log": text, "log_start": end - len(data), "log_end": end, "log_size": size}}


def main(action: str, *arguments: str) -> dict[str, Any]:
    # A lock of this kind is not inherited by the keeper.
    with open(FOLDER.with_suffix(".lock"), "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        return show(*arguments) if action == "show" else {"start": start, "stop": stop}[action]()


if __name__ == "__main__":
    try:
        print("\n" + json.dumps(main(*sys.argv[1:])))
    except OSError as error:
        sys.exit(f"Cannot keep a job in {FOLDER}: {error.strerror}. The home folder must be writable and have room.")
