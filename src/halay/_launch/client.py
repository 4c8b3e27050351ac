"""A connection that runs through a client process: ssh, srun, or a shell on this machine."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Iterable

from halay._launch.blame import Failure, describe_status
from halay._launch.connection import SLOW_HOST, Connection, HostError, Phase
from halay._launch.job import Destination, Way
from halay._launch.link import CHUNK_BYTES
from halay._launch.login import judge_greeting, quote_errors, split_greeting
from halay._launch.processes import send_signal
from halay._launch.ssh import spell_login
from halay._launch.ways import advise_a_trial, client_environment, explain_client_failure
from halay._linux import memfd_create

DESCRIPTORS_EACH = 2
_LAST_WORDS_SECONDS = 0.5
_LEAVING_SECONDS = 2.0
_SSH_FAILED = 255


class ClientConnection(Connection):
    def __init__(self, destination: Destination, command: list[str], keep: Collection[int]) -> None:
        self.command = command
        self._banners = b""
        self._errors = memfd_create("halay-errors")
        link, far_end = socket.socketpair()
        super().__init__(destination, link)
        with far_end:
            self._client = subprocess.Popen(
                command,
                env=client_environment(destination.way),
                stdin=far_end.fileno(),
                stdout=far_end.fileno(),
                stderr=self._errors,
                pass_fds=keep,
                process_group=0,
            )

    @property
    def has_exited(self) -> bool:
        return self._client.poll() is not None

    def hang_up(self) -> None:
        super().hang_up()
        if self.phase is Phase.CALLING:
            self.cut_off()

    def close(self) -> None:
        os.close(self._errors)

    def cut_off(self) -> None:
        self._signal(signal.SIGTERM)

    def explain_end(self) -> Failure:
        self._await_client(_LAST_WORDS_SECONDS)
        name, way, status = self.destination.name, self.destination.way, self._client.returncode
        errors = self._read_errors()
        how = "it closed the connection" if status is None else f"{way.value} {describe_status(status)}"
        if self.phase is not Phase.CALLING:
            return Failure(1, f"lost {name}: {how}.{quote_errors(errors)}")
        has_logged_in = way is Way.SSH and status != _SSH_FAILED
        known = None if has_logged_in else explain_client_failure(self.destination, errors)
        problem, fix = known or (how, advise_a_trial(self.destination))
        return Failure(1, f"cannot start on {name}: {problem}. {fix}{self._quote_output()}")

    def explain_silence(self, seconds: float) -> Failure:
        name = self.destination.name
        if self.phase is Phase.RUNNING:
            return Failure(
                1,
                f"lost {name}: it has been silent for {seconds:g} s. It is down or frozen, or the network is cut. "
                "To sit out longer outages, raise --gloo-timeout-seconds.",
            )
        return Failure(
            1, f"{name} is not ready after {seconds:g} s. Allow more time with --start-timeout. {self.explain_delay()}"
        )

    def explain_delay(self) -> str:
        """A prompt would be at the end of its output."""
        if self.phase is not Phase.CALLING or self.destination.way is Way.LOCAL:
            guess = SLOW_HOST
        elif self.destination.way is Way.SRUN:
            guess = "Slurm may be busy, or a file system may hang."
        else:
            guess = (
                "Its shell's start-up files may be waiting, a file system may hang, or a ControlMaster connection may "
                f"be dead. Check that `ssh {spell_login(self.destination)} true` returns at once, and asks nothing."
            )
        return guess + self._quote_output()

    def _quote_output(self) -> str:
        return quote_errors(self._banners.decode(errors="replace") + "\n" + self._read_errors())

    def _after_greeting(self, data: bytes) -> bytes:
        self._banners = self._banners[-CHUNK_BYTES:] + data
        if not (found := split_greeting(self._banners)):
            return b""
        greeting, rest = found
        if problem := judge_greeting(self.destination.name, sys.executable, greeting):
            raise HostError(Failure(1, problem))
        self.phase, self.silence, self._banners = Phase.CHECKING, 0.0, b""
        return rest

    def _read_errors(self) -> str:
        start = max(0, os.fstat(self._errors).st_size - CHUNK_BYTES)
        return os.pread(self._errors, CHUNK_BYTES, start).decode(errors="replace")

    def _await_client(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._client.wait(seconds)

    def _signal(self, number: int) -> None:
        if not self.has_exited:
            send_signal(number, [-self._client.pid])


def end_clients(connections: Iterable[Connection]) -> None:
    """After `hang_up` a client leaves by itself, unless its host is cut off."""
    clients = [each for each in connections if isinstance(each, ClientConnection)]
    for number, seconds in ((signal.SIGTERM, _LEAVING_SECONDS), (signal.SIGKILL, _LAST_WORDS_SECONDS)):
        deadline = time.monotonic() + seconds
        for client in clients:
            client._await_client(max(0.0, deadline - time.monotonic()))
            client._signal(number)
    for client in clients:
        client._await_client(_LAST_WORDS_SECONDS)
