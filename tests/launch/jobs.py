"""Real launches for tests. Every wait is for a condition, under a deadline that only a hang reaches."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil

DEADLINE_SECONDS = 60
HALAY_RUN = [sys.executable, "-m", "halay", "run"]
_PRELUDE = "import os, signal, subprocess, sys, time\nrank = int(os.environ['HOROVOD_RANK'])\n"


def python(code: str) -> list[str]:
    """A command that runs `code`, with the usual modules imported and `rank` set."""
    return [sys.executable, "-c", _PRELUDE + textwrap.dedent(code)]


def clean_environment(**extra: str) -> dict[str, str]:
    def steers_the_launcher(name: str) -> bool:
        return name.startswith(("HOROVOD_", "PYTHONUNBUFFERED", "SLURM_")) or name.endswith("_THREADS")

    return {name: value for name, value in os.environ.items() if not steers_the_launcher(name)} | extra


def _restore_signals() -> None:
    """The tests may run under nohup, or behind a script's `&`."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def started(*arguments: Any, launcher: list[str] = HALAY_RUN, **options: Any) -> Iterator[subprocess.Popen]:
    defaults = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "env": clean_environment(),
        "process_group": 0,
        "bufsize": 0,
        "preexec_fn": _restore_signals,
    }
    with subprocess.Popen([*launcher, *arguments], **defaults | options) as process:
        try:
            yield process
        finally:
            process.kill()


def run(*arguments: Any, input: bytes | None = None, **options: Any) -> subprocess.CompletedProcess:
    if input is not None:
        options["stdin"] = subprocess.PIPE
    with started(*arguments, **options) as process:
        stdout, stderr = process.communicate(input, timeout=DEADLINE_SECONDS)
    return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


def output_of(rank: int, output: bytes, stream: str = "stdout") -> list[bytes]:
    prefix = f"[{rank}]<{stream}>:".encode()
    return [line.removeprefix(prefix) for line in output.split(b"\n") if line.startswith(prefix)]


def last_line(output: bytes) -> str:
    return output.decode().splitlines()[-1]


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def read_until(descriptor: int, text: bytes, count: int = 1) -> bytes:
    seen = bytearray()

    def has_come() -> bool:
        with contextlib.suppress(BlockingIOError):
            seen.extend(data := os.read(descriptor, 65536))
            assert data, f"the output ended without {text!r}: {seen!r}"
        return seen.count(text) >= count

    os.set_blocking(descriptor, False)
    wait_until(has_come)
    os.set_blocking(descriptor, True)
    return bytes(seen)


def living(processes: list[psutil.Process]) -> list[psutil.Process]:
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def rows(output: bytes) -> list[str]:
    """What a wide terminal shows after `output`."""
    shown = []
    for line in output.decode().split("\n"):
        row = ""
        for text in line.split("\r"):
            row = text[3:] if text.startswith("\x1b[K") else text + row[len(text) :]
        shown.append(row.rstrip())
    return shown
