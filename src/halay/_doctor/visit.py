"""One login to one host, and the questions put to the examiner there. Every wait has a limit."""

import contextlib
import json
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable
from typing import Any, TypeVar

from halay._doctor.examiner import ANSWER_MARK
from halay._launch.job import Destination
from halay._launch.login import quote_errors, split_greeting
from halay._launch.ways import advise_a_trial, client_command, client_environment, explain_client_failure

_T = TypeVar("_T")
_ANSWER_SECONDS = 90  # More than any limit of the examiner's own.
_PARTING_SECONDS = 2
_KEPT_BYTES = 1 << 20


class LostError(Exception):
    """The login failed, or has ended. The text has the cause and the fix."""


class CheckError(Exception):
    """The examiner could not do what it was asked to. It takes further questions."""


class Visit:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._client: subprocess.Popen[bytes] | None = None
        self._output = b""
        self._errors = b""

    def start(self, identity: str | None) -> None:
        command, environment = client_command(self._destination, identity), client_environment(self._destination.way)
        pipe = subprocess.PIPE
        try:
            # In a session of its own, the client has no terminal on which to ask for a password.
            self._client = subprocess.Popen(
                command, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True
            )
        except OSError as error:
            fix = "Install it." if isinstance(error, FileNotFoundError) else "Check the limits that `ulimit -a` shows."
            raise LostError(f"cannot run {command[0]} on this machine: {error.strerror}. {fix}") from None

    def greet(self, script: bytes, seconds: float) -> dict[str, Any]:
        return self._exchange(script, split_greeting, seconds)

    def ask(self, question: str, **arguments: object) -> Any:
        answer = self._exchange(json.dumps([question, arguments]).encode() + b"\n", _split_answer, _ANSWER_SECONDS)
        if "error" in answer:
            raise CheckError(answer["error"])
        return answer["value"]

    def hang_up(self) -> None:
        """The examiner ends when its input does."""
        if self._client and self._client.stdin:
            self._client.stdin.close()

    def end(self, deadline: float) -> None:
        if self._client is None:
            return
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._client.wait(max(0, deadline - time.monotonic()))
        if self._client.poll() is None:
            os.killpg(self._client.pid, signal.SIGKILL)
            self._client.wait()

    def _exchange(self, unsent: bytes, split: Callable[[bytes], tuple[_T, bytes] | None], seconds: float) -> _T:
        assert self._client and self._client.stdin and self._client.stdout and self._client.stderr
        stdin, stdout, stderr = self._client.stdin, self._client.stdout.fileno(), self._client.stderr.fileno()
        poller, unended = select.poll(), {stdout, stderr}
        for descriptor in unended:
            poller.register(descriptor, select.POLLIN)
        poller.register(stdin, select.POLLOUT)
        deadline = time.monotonic() + seconds
        while not (whole := split(self._output)):
            if not unended or (left := deadline - time.monotonic()) <= 0:
                raise LostError(self._explain(None if stdout not in unended else seconds))
            for descriptor, _ in poller.poll(1000 * min(left, _ANSWER_SECONDS)):
                if descriptor not in unended:
                    try:
                        unsent = unsent[os.write(descriptor, unsent[: select.PIPE_BUF]) :]
                    except OSError:  # The client's output will say why it has gone.
                        unsent = b""
                    if not unsent:
                        poller.unregister(descriptor)
                elif not self._read(descriptor, is_error=descriptor == stderr):
                    poller.unregister(descriptor)
                    unended.remove(descriptor)
                    if descriptor == stdout:  # A shared SSH connection may hold the other stream open for long.
                        deadline = min(deadline, time.monotonic() + _PARTING_SECONDS)
        result, self._output = whole
        return result

    def _read(self, descriptor: int, is_error: bool) -> bool:
        data = os.read(descriptor, 1 << 16)
        if is_error:
            self._errors = (self._errors + data)[-_KEPT_BYTES:]
        else:
            self._output = (self._output + data)[-_KEPT_BYTES:]
        return bool(data)

    def _explain(self, silent_seconds: float | None) -> str:
        errors = self._errors.decode(errors="replace")
        known = explain_client_failure(self._destination, errors)
        if known and silent_seconds is None:
            return f"{known[0]}. {known[1]}"
        fix = advise_a_trial(self._destination) + quote_errors(errors)
        if silent_seconds is None:
            return f"the connection ended early. {fix}"
        return f"it was silent for {silent_seconds:g} s. A start-up file of its shell or a file system may hang. {fix}"


def end_visits(visits: list[Visit]) -> None:
    deadline = time.monotonic() + _PARTING_SECONDS
    for visit in visits:
        visit.hang_up()
    for visit in visits:
        visit.end(deadline)


def _split_answer(output: bytes) -> tuple[dict[str, Any], bytes] | None:
    answer, ended, rest = output.partition(b"\n" + ANSWER_MARK)[2].partition(b"\n")
    return (json.loads(answer), rest) if ended else None
