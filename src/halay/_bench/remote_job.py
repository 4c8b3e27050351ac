"""A contestant's ranks on real hosts. Questions go into the launcher's input, and answers come out of its output."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time
from typing import Any

from halay._bench.job import ONE_THREAD, Job, result_of
from halay._bench.rank import ANSWER_MARK, SECRET_VARIABLE


class RemoteJob(Job):
    def start(self) -> None:
        self._make_folder()
        self._unread = b""
        command = [sys.executable, "-P", "-m", "halay._bench.rank.remote", self._contestant.backend]
        environment = {**os.environ, **ONE_THREAD, **self._contestant.environment}
        self._launch(command, environment | {SECRET_VARIABLE: secrets.token_hex()}, streams=subprocess.PIPE)

    def wait_until_ready(self) -> None:
        self._check_sizes(self._collect(time.monotonic() + self._timeout))

    def _send(self, message: dict[str, Any]) -> None:
        assert self._launcher.stdin is not None
        with contextlib.suppress(OSError):  # a dead job is reported when its answer is due
            os.write(self._launcher.stdin.fileno(), json.dumps(message).encode() + b"\n")

    def _collect(self, deadline: float) -> list[Any]:
        assert self._launcher.stdout is not None
        results: list[Any] = []
        while len(results) < self._ranks:
            received = os.read(self._wait_for([self._launcher.stdout], deadline).fileno(), 1 << 16)
            if not received:
                raise self._early_end()
            *lines, self._unread = (self._unread + received).split(b"\n")
            for line in lines:
                _, mark, answer = line.partition(ANSWER_MARK.encode())
                if mark:
                    results.append(result_of(answer))
                else:
                    with self._log.open("ab") as log:
                        log.write(line + b"\n")
        return results

    def _end_processes(self) -> None:
        with self._launcher:  # closes the pipes
            super()._end_processes()
