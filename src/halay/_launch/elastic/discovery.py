"""Runs the user's host discovery script again and again, without holding up the switchboard."""

import os
import shlex
import signal
import subprocess
import time
from collections.abc import Mapping
from typing import NamedTuple

from halay._launch.blame import describe_status
from halay._launch.hosts import Host, merge, parse_host
from halay._launch.job import LaunchError
from halay._launch.login import quote_errors
from halay._launch.processes import send_signal
from halay._linux import memfd_create

_INTERVAL_SECONDS = 1.0
_LIMIT_SECONDS = 60.0
_MOST_BYTES = 16 * 1024 * 1024
_CANNOT_RUN = (126, 127)


class Mishap(NamedTuple):
    text: str
    is_lasting: bool = False  # Trying again is unlikely to help.


class Discovery:
    def __init__(self, script: str, default_slots: int, environment: Mapping[str, str]) -> None:
        # It is a shell command, as in Horovod. But a file's name needs neither quotes nor `./`.
        self._command = shlex.quote(os.path.abspath(script)) if os.path.isfile(script) else script
        self._default_slots = default_slots
        self._environment = environment
        self._process: subprocess.Popen[bytes] | None = None
        self._outputs: list[int] = []
        self._due = 0.0

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def poll(self) -> list[Host] | Mishap | None:
        """The result of a run, once it has ended."""
        now = time.monotonic()
        if self._process is None:
            return self._start(now) if now >= self._due else None
        status = self._process.poll()
        is_too_long = any(os.fstat(each).st_size > _MOST_BYTES for each in self._outputs)
        if status is None and now < self._due and not is_too_long:
            return None
        output, errors = (os.pread(each, _MOST_BYTES, 0).decode("utf-8-sig", "replace") for each in self._outputs)
        self.close()
        self._due = now + _INTERVAL_SECONDS
        if is_too_long:
            return Mishap(f"printed more than {_MOST_BYTES >> 20} MiB, which is the limit.", is_lasting=True)
        if status is None:
            return Mishap(f"has not ended within {_LIMIT_SECONDS:g} s.")
        if status:
            return Mishap(f"{describe_status(status)}.{quote_errors(errors)}", status in _CANNOT_RUN)
        return read_hosts(output, self._default_slots)

    def close(self) -> None:
        if self._process is not None:
            if self._process.poll() is None:
                send_signal(signal.SIGKILL, [-self._process.pid])
                self._process.wait()
            self._process = None
        while self._outputs:
            os.close(self._outputs.pop())

    def _start(self, now: float) -> Mishap | None:
        try:
            self._outputs += [memfd_create("halay-discovery") for _ in range(2)]
            self._process = subprocess.Popen(
                self._command,
                shell=True,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=self._outputs[0],
                stderr=self._outputs[1],
                process_group=0,
            )
        except OSError as error:
            self.close()
            self._due = now + _INTERVAL_SECONDS
            return Mishap(f"could not be started: {error.strerror}.")
        self._due = now + _LIMIT_SECONDS
        return None


def read_hosts(output: str, default_slots: int) -> list[Host] | Mishap:
    """One `HOST` or `HOST:SLOTS` a line. A line that is repeated counts once."""
    hosts = []
    for line in filter(None, dict.fromkeys(line.partition("#")[0].strip() for line in output.splitlines())):
        host = parse_host(line)
        if host is None:
            return Mishap(f"printed {line[:200]!r}, which is not HOST or HOST:SLOTS.", is_lasting=True)
        has_slots = ":" in line.rpartition("]")[2]
        hosts.append(host if has_slots else host._replace(slots=default_slots))
    try:
        return merge(hosts) or Mishap("printed no host.")
    except LaunchError as error:
        return Mishap(f"printed a bad list: {error}", is_lasting=True)
