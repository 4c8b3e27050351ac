"""Linux's means of starting processes that cannot get away."""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SWEEP_SECONDS = 2.0
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A scheduler may send these to every process of a job. They are meant for the ranks.
SURVIVED_SIGNALS = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def survivable_signals() -> list[int]:
    """What the user ignores, as nohup does, stays ignored for the ranks to inherit."""
    return [number for number in SURVIVED_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]


def watch_signals(numbers: Iterable[int]) -> tuple[int, int]:
    """The two ends of a pipe that gets the number of each such signal as a byte."""
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    for number in numbers:
        signal.signal(number, lambda number, frame: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    return reading, writing


def _load_prctl() -> Callable[..., int]:
    prctl = ctypes.CDLL(None).prctl
    prctl.argtypes = [ctypes.c_int] + [ctypes.c_ulong] * 4
    return prctl


def adopt_orphans() -> None:
    _load_prctl()(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_with_parent(parent: int) -> None:
    """Have this process get SIGTERM when its parent's thread ends, however that happens."""
    _load_prctl()(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
    if os.getppid() != parent:
        signal.raise_signal(signal.SIGTERM)


def raise_file_limit() -> tuple[int, int]:
    """As far as is allowed. Returns the limits that there were."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return soft, hard


class Spawner:
    """Starts ranks. This process adopts their orphans, so even a daemon stays its descendant."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._prctl = _load_prctl()
        adopt_orphans()
        # Each rank costs this process a few descriptors. The ranks themselves keep the user's limit.
        self._file_limits = raise_file_limit()

    def spawn(
        self, command: list[str], environment: Mapping[str, str], streams: tuple[int, int, int], keep: list[int]
    ) -> "subprocess.Popen[bytes]":
        """Start a process in a group of its own. Call it from the main thread, whose end would kill the child.

        Other threads may be running, so `_prepare_child` must take no lock.
        """
        return subprocess.Popen(
            command,
            env=environment,
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            pass_fds=keep,
            process_group=0,
            preexec_fn=self._prepare_child,
        )

    def _prepare_child(self) -> None:
        self._prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if os.getppid() != self._pid:  # The parent died before the request took hold.
            os._exit(1)
        resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limits)


class _Status(NamedTuple):
    parent: int
    session: int
    started: int
    living: bool


def job_processes(agent: int, *, except_under: Collection[int] = ()) -> set[int]:
    """The living processes in an agent's session, and all their descendants. The agent is not among them."""
    children: dict[int, list[int]] = {}
    session = [agent]
    for pid, status in _all_processes().items():
        if status.living:
            children.setdefault(status.parent, []).append(pid)
            if status.session == agent:
                session.append(pid)
    return _with_descendants(session, children) - _with_descendants(except_under, children) - {agent}


def marked_orphans(agent: int, name: str, value: str) -> set[int]:
    """The processes younger than a dead agent that started with this variable."""
    entry = os.fsencode(f"{name}={value}")
    everyone = _all_processes()
    found = set()
    for pid, status in everyone.items():
        if agent in everyone and status.started >= everyone[agent].started:
            with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
                if entry in file.read().split(b"\0"):
                    found.add(pid)
    return found


def _all_processes() -> dict[int, _Status]:
    found = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            # A process whose main thread has ended shows as a zombie while its other threads run.
            living = fields[0] != b"Z" or int(fields[17]) > 1
            found[int(name)] = _Status(int(fields[1]), int(fields[3]), int(fields[19]), living)
    return found


def _with_descendants(roots: Iterable[int], children: Mapping[int, list[int]]) -> set[int]:
    found: set[int] = set()
    waiting = list(roots)
    while waiting:
        if (pid := waiting.pop()) not in found:
            found.add(pid)
            waiting += children.get(pid, [])
    return found


def kill_all(find: Callable[[], set[int]]) -> None:
    """Until none is found: a process may fork between being listed and being killed."""
    deadline = time.monotonic() + _SWEEP_SECONDS
    while time.monotonic() < deadline and (left := find()):
        send_signal(signal.SIGKILL, left)
        time.sleep(0.01)


def send_signal(number: int, pids: Iterable[int]) -> None:
    """Signal the processes that still exist. A negative id is a process group."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
