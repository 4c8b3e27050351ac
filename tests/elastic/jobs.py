"""Real elastic jobs that a test steers: it reads what the workers say, and signals them."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from tests.launch.jobs import DEADLINE_SECONDS, HALAY_RUN, started

TRAINER = [sys.executable, str(Path(__file__).with_name("trainer.py"))]


class ElasticJob:
    """A worker reports an event by printing a JSON object on a line. Each gets the key `worker`."""

    def __init__(self, process, rig):
        self.process = process
        self.lines = []
        self.events = []
        self._rig = rig
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def output(self):
        return "\n".join(self.lines)

    def wait_until(self, find, what="the condition"):
        deadline = time.monotonic() + 2 * DEADLINE_SECONDS
        while True:
            is_over = not self._reader.is_alive() or time.monotonic() > deadline
            if found := find():
                return found
            assert not is_over, f"waited in vain for {what}:\n" + "\n".join(self._remarks()[-80:] + self.lines[-5:])
            time.sleep(0.005)

    def wait_for(self, pattern):
        return self.wait_until(lambda: re.search(pattern, "\n".join(self._remarks())), repr(pattern))

    def matching(self, start=0, **fields):
        return [event for event in self.events[start:] if fields.items() <= event.items()]

    def event(self, **fields):
        """The first event with these fields, whenever it came."""
        return self.wait_until(lambda: self.matching(**fields), fields)[0]

    def next_event(self, **fields):
        start = len(self.events)
        return self.wait_until(lambda: self.matching(start, **fields), fields)[0]

    def process_of(self, worker):
        """It needs an event of that worker with a `pid`."""
        pid = self.wait_until(lambda: [event["pid"] for event in self.matching(worker=worker) if "pid" in event])[0]
        return self._rig.process(pid) if self._rig else psutil.Process(pid)

    def signal(self, worker, number=signal.SIGKILL):
        self.process_of(worker).send_signal(number)

    def wait(self):
        """The job's exit code."""
        self.wait_until(lambda: not self._reader.is_alive(), "the job's end")
        return self.process.wait(DEADLINE_SECONDS)

    def _remarks(self):
        return [line for line in self.lines if "<stdout>:{" not in line]

    def _read(self):
        with open(os.dup(self.process.stdout.fileno()), errors="replace") as output:
            for line in output:
                self.lines.append(line.rstrip("\n"))
                if match := re.match(r"\[(\d+)\]<stdout>:(\{.*\})$", line):
                    with contextlib.suppress(ValueError):
                        self.events.append(json.loads(match[2]) | {"worker": int(match[1])})


@contextlib.contextmanager
def elastic_job(*arguments, rig=None, **options):
    """`arguments` are those of `halay run`. With a `rig`, it runs in that cluster."""
    launcher = [*rig.prefix(), *HALAY_RUN] if rig else HALAY_RUN
    with started(*map(str, arguments), launcher=launcher, stderr=subprocess.STDOUT, **options) as process:
        yield ElasticJob(process, rig)


class HostList:
    """A discovery script whose output a test changes."""

    def __init__(self, folder, *hosts):
        self._file = folder / "hosts"
        self.script = folder / "discover.sh"
        self.script.write_text(f"#!/bin/sh\nexec cat {self._file}\n")
        self.script.chmod(0o755)
        self.flags = ["--host-discovery-script", self.script]
        self.set(*hosts)

    def set(self, *hosts):
        (draft := self._file.with_suffix(".new")).write_text("".join(f"{host}\n" for host in hosts))
        draft.replace(self._file)

    def fail(self):
        self._file.unlink()
