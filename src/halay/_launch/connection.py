"""The switchboard's handle on one host: the ssh or srun client, and the link to the agent behind it."""

import contextlib
import enum
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Mapping

from halay._launch.blame import Failure, describe_status
from halay._launch.channel import Channel
from halay._launch.job import Destination, Way
from halay._launch.link import CHUNK_BYTES, Frame, FrameReader
from halay._launch.login import judge_greeting, quote_errors, split_greeting
from halay._launch.processes import send_signal
from halay._launch.srun import explain_srun_failure
from halay._launch.ssh import explain_ssh_failure, spell_login

DESCRIPTORS_EACH = 2
_LAST_WORDS_SECONDS = 0.5
_LEAVING_SECONDS = 2.0
_SSH_FAILED = 255


class Phase(enum.IntEnum):
    CALLING = enum.auto()
    CHECKING = enum.auto()  # The agent has greeted us.
    READY = enum.auto()
    RUNNING = enum.auto()  # All its ranks have started.


class HostError(Exception):
    """A host cannot go on. The argument is a `Failure`."""


class Connection:
    def __init__(
        self, destination: Destination, command: list[str], environment: Mapping[str, str], keep: Collection[int]
    ) -> None:
        self.destination = destination
        self.phase = Phase.CALLING
        self.silence = 0.0
        self.unacknowledged = 0  # Bytes of output.
        self._banners = b""
        self._reader = FrameReader()
        self._errors = os.memfd_create("halay-errors")
        self._socket, far_end = socket.socketpair()
        self.channel = Channel(self._socket.fileno(), self._socket.fileno())
        with far_end:
            self._client = subprocess.Popen(
                command,
                env=environment,
                stdin=far_end.fileno(),
                stdout=far_end.fileno(),
                stderr=self._errors,
                pass_fds=keep,
                process_group=0,
            )

    @property
    def has_exited(self) -> bool:
        return self._client.poll() is not None

    def read(self) -> list[Frame]:
        data = self.channel.read()
        try:
            if self.phase is Phase.CALLING:
                data = self._after_greeting(data)
            if data:
                self.silence = 0.0
            return self._reader.feed(data)
        except ValueError:
            advice = "Something that the login shell starts there may be writing to it: check its start-up files."
            raise HostError(Failure(1, f"the connection to {self.destination.name} is garbled. {advice}")) from None

    def hang_up(self) -> None:
        """The agent takes this as the order to end what is left."""
        self.channel.abandon()
        self._socket.close()
        if self.phase is Phase.CALLING:
            self.cut_off()

    def close(self) -> None:
        """Once it is hung up, and the client has exited."""
        os.close(self._errors)

    def cut_off(self) -> None:
        """End a client that has nobody to take leave of."""
        self._signal(signal.SIGTERM)

    def explain_end(self) -> Failure:
        """Why the connection has closed before the agent's last word."""
        self._await_client(_LAST_WORDS_SECONDS)
        name, way, status = self.destination.name, self.destination.way, self._client.returncode
        errors = self._read_errors()
        how = "it closed the connection" if status is None else f"{way.value} {describe_status(status)}"
        if self.phase is not Phase.CALLING:
            return Failure(1, f"lost {name}: {how}.{quote_errors(errors)}")
        known = None
        advice = "Check that Python starts there."
        if way is Way.SSH:
            known = explain_ssh_failure(self.destination, errors) if status == _SSH_FAILED else None
            advice = f"Check that `ssh {spell_login(self.destination)} {sys.executable} -V` works."
        elif way is Way.SRUN:
            known = explain_srun_failure(errors)
            advice = f"Check that `srun --overlap -N1 -n1 -w {name} {sys.executable} -V` works."
        problem, fix = known or (how, advice)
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
        """What may keep the host from getting ready. A prompt would be at the end of its output."""
        if self.phase is not Phase.CALLING or self.destination.way is Way.LOCAL:
            guess = "A file system may hang there, or the host may have gone down."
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

    @staticmethod
    def end_clients(connections: Collection["Connection"]) -> None:
        """After `hang_up` a client leaves by itself, unless its host is cut off."""
        for number, seconds in ((signal.SIGTERM, _LEAVING_SECONDS), (signal.SIGKILL, _LAST_WORDS_SECONDS)):
            deadline = time.monotonic() + seconds
            for connection in connections:
                connection._await_client(max(0.0, deadline - time.monotonic()))
                connection._signal(number)
        for connection in connections:
            connection._await_client(_LAST_WORDS_SECONDS)
