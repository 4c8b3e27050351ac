"""One contestant's running ranks: starts them, puts questions to them, and ends them."""

import contextlib
import json
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO, Any, TypeVar

from halay._bench.contestants import Contestant
from halay._bench.rank import socket_in

ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_SECONDS_TO_EXIT = 5.0
_LOG_LINES_SHOWN = 12

Readable = TypeVar("Readable", socket.socket, IO[bytes])


class JobFailure(Exception):
    """A contestant crashed, gave no answer in time, or gave a wrong result."""


def failure_with_log(cause: str, log: Path) -> JobFailure:
    lines = [line for line in log.read_text(errors="replace").splitlines() if line.strip()]
    return JobFailure("\n    ".join([cause, *lines[-_LOG_LINES_SHOWN:]]))


def result_of(line: bytes) -> Any:
    """From a rank's answer."""
    answer = json.loads(line)
    if "wrong" in answer:
        raise JobFailure(f"wrong result: {answer['wrong']}")
    return answer["result"]


def end_launcher(launcher: "subprocess.Popen[bytes]") -> None:
    """Of one that has been told to stop."""
    try:
        launcher.wait(_SECONDS_TO_EXIT)
    except subprocess.TimeoutExpired:
        os.killpg(launcher.pid, signal.SIGKILL)
        launcher.wait()


def _lend_rank_package(folder: Path) -> None:
    """Lets another Python, run in `folder`, import what the ranks need and nothing else of Halay."""
    for package in (folder / "halay", folder / "halay/_bench"):
        package.mkdir()
        (package / "__init__.py").touch()
    (folder / "halay/_bench/rank").symlink_to(Path(__file__).absolute().with_name("rank"))


class Job:
    """Every rank holds a connection to this process, and exits when that closes, however it closes."""

    def __init__(self, contestant: Contestant, ranks: int, timeout: float) -> None:
        self._contestant = contestant
        self._ranks = ranks
        self._timeout = timeout
        self._connections: list[socket.socket] = []
        self._listeners: list[socket.socket] = []
        self._resources = contextlib.ExitStack()

    def start(self) -> None:
        """Returns at once, so that several jobs can do their imports at the same time."""
        folder = self._make_folder()
        listener = self._resources.enter_context(socket.socket(socket.AF_UNIX))
        self._listeners.append(listener)
        with socket_in(Path(folder)) as address:
            listener.bind(address)
        listener.listen(self._ranks)
        python, working_folder = [sys.executable, "-P"], None
        if self._contestant.python:
            python, working_folder = [self._contestant.python, "-E", "-B"], folder
            _lend_rank_package(Path(folder))
        command = [*python, "-m", "halay._bench.rank", self._contestant.backend, folder]
        environment = {**os.environ, **ONE_THREAD, **self._contestant.environment, "TMPDIR": folder}
        if aliases := self._contestant.library_aliases:
            for name, library in aliases.items():
                Path(folder, name).symlink_to(library)
            environment["LD_LIBRARY_PATH"] = f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
        self._launch(command, environment, working_folder)

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + self._timeout
        while len(self._connections) < self._ranks:
            self._connections.append(self._wait_for(self._listeners, deadline).accept()[0])
        self._check_sizes(self._collect(deadline))

    def ask(self, task: str, **arguments: Any) -> list[Any]:
        """Has every rank run `task`, and returns their results in no particular order."""
        self._send({"task": task, "arguments": arguments})
        return self._collect(time.monotonic() + self._timeout)

    def finish(self) -> None:
        """Lets idle ranks exit in their library's own way. `close` must still follow."""
        self._send({"task": "finish"})
        self._launcher_exits_within(_SECONDS_TO_EXIT)

    def close(self) -> None:
        self._resources.close()

    def _make_folder(self) -> str:
        folder = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="halay-bench-"))
        self._log = Path(folder, "output")
        return folder

    def _launch(
        self, command: list[str], environment: dict[str, str], folder: str | None = None, streams: int | None = None
    ) -> None:
        try:
            with self._log.open("ab") as log:
                self._launcher = subprocess.Popen(
                    [*self._contestant.launcher, *command],
                    env=environment,
                    cwd=folder,
                    stdin=streams or subprocess.DEVNULL,
                    stdout=streams or log,
                    stderr=log,
                    start_new_session=True,  # Ctrl-C reaches this process alone, which then ends the job
                )
        except OSError as error:
            raise JobFailure(f"{self._contestant.launcher[0]} can't be started: {error.strerror}") from None
        self._resources.callback(self._end_processes)

    def _check_sizes(self, sizes: list[int]) -> None:
        if set(sizes) != {self._ranks}:
            raise JobFailure(
                f"its ranks found themselves in a job of {min(sizes)}, not {self._ranks}. "
                "The library that they loaded doesn't belong to their launcher."
            )

    def _send(self, message: dict[str, Any]) -> None:
        self._signal_if_polling(signal.SIGCONT)
        for connection in self._connections:
            with contextlib.suppress(OSError):  # a dead rank is reported when its answer is due
                connection.sendall(json.dumps(message).encode() + b"\n")

    def _collect(self, deadline: float) -> list[Any]:
        pending = dict.fromkeys(self._connections, b"")
        results = []
        while pending:
            connection = self._wait_for(list(pending), deadline)
            try:
                received = connection.recv(1 << 16)
            except ConnectionError:
                received = b""
            if not received:
                raise self._early_end()
            pending[connection] += received
            if received.endswith(b"\n"):
                results.append(result_of(pending.pop(connection)))
        self._signal_if_polling(signal.SIGSTOP)
        return results

    def _signal_if_polling(self, number: int) -> None:
        for connection in self._connections if self._contestant.polls else ():
            process, _, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, number)

    def _wait_for(self, sockets: list[Readable], deadline: float) -> Readable:
        poller = select.poll()
        for each in sockets:
            poller.register(each, select.POLLIN)
        while not (events := poller.poll(250)):
            if self._launcher.poll() is not None:
                raise self._failure(f"its launcher exited with code {self._launcher.returncode}")
            if time.monotonic() > deadline:
                raise self._failure(f"no answer in {self._timeout:g} s (raise --timeout if it is just slow)")
        return next(each for each in sockets if each.fileno() == events[0][0])

    def _early_end(self) -> JobFailure:
        self._launcher_exits_within(_SECONDS_TO_EXIT)  # its last words say why
        return self._failure("a rank ended early")

    def _failure(self, cause: str) -> JobFailure:
        return failure_with_log(cause, self._log)

    def _end_processes(self) -> None:
        # The launcher goes first: told to stop, it ends its ranks and removes their shared memory.
        self._launcher.terminate()
        for each in (*self._connections, *self._listeners):
            each.close()
        end_launcher(self._launcher)

    def _launcher_exits_within(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._launcher.wait(seconds)
        return self._launcher.returncode is not None
