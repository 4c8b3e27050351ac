"""`tether.py [--led] COMMAND...` runs a command of which nothing outlives its caller.

sshd lets a command run on when the client is gone. Here that, like SIGTERM, asks the command to end, and a second
request kills it. With --led, standard input has a line of variables as JSON, and then a byte for each request.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
import signal
import stat
import sys
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

# A launcher gives its ranks a minute to write a checkpoint.
_GRACE_SECONDS = 65
_LEFTOVER_SECONDS = 3
_TICK_SECONDS = 0.1
_PR_SET_CHILD_SUBREAPER = 36
_WATCHED = {signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGCHLD}


class Process(NamedTuple):
    pid: int
    name: str
    parent: int
    group: int
    ignores_sigterm: bool


class Relay(threading.Thread):
    """Passes output on while somebody takes it. A broken pipe would kill a command as it says that it saves."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(daemon=True)
        self.descriptor, self.is_broken = descriptor, False
        self._outlet, self.inlet = os.pipe()

    def run(self) -> None:
        while data := os.read(self._outlet, 1 << 16):
            try:
                while data and not self.is_broken:
                    data = data[os.write(self.descriptor, data) :]
            except OSError:
                self.is_broken = True


class Requests:
    """Counts them by source, as a node that stops signals both ends of a connection for the same reason."""

    def __init__(self, is_led: bool, relays: list[Relay]) -> None:
        self._caller, self._is_led, self._relays = os.getppid(), is_led, relays
        self._signals = self._from_leader = 0

    def wait(self, seconds: float) -> int:
        received = signal.sigtimedwait(_WATCHED, seconds)
        # A terminal sends those of its keys to the command too.
        ignored = (signal.SIGCHLD, signal.SIGINT, signal.SIGQUIT) if os.isatty(0) else (signal.SIGCHLD,)
        if received and received.si_signo not in ignored:
            self._signals = max(1, self._signals + (received.si_signo != signal.SIGHUP))
        if self._is_led and select.select([0], [], [], 0)[0]:
            self._is_led = bool(os.read(0, 1))
            self._from_leader += 1
        is_deserted = os.getppid() != self._caller or any(relay.is_broken for relay in self._relays)
        return max(self._signals, self._from_leader, is_deserted)


def descendants() -> list[Process]:
    children: dict[int, list[Process]] = {}
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            head, _, tail = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")
            fields = tail.split()
            ignores = bool(int(fields[30]) >> (signal.SIGTERM - 1) & 1)
            process = Process(int(pid), head.partition("(")[2], int(fields[1]), int(fields[2]), ignores)
            children.setdefault(process.parent, []).append(process)
    found = children.pop(os.getpid(), [])
    for process in found:
        found.extend(children.pop(process.pid, []))
    return found


def send(process: Process, number: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(process.pid, number)


def spawn(command: list[str], variables: dict[str, str], relays: list[Relay], is_led: bool) -> int:
    actions: list[tuple[Any, ...]] = [(os.POSIX_SPAWN_DUP2, relay.inlet, relay.descriptor) for relay in relays]
    actions += [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)] * is_led
    # It stays in the terminal's foreground group, if there is one.
    group: dict[str, Any] = {} if os.isatty(0) else {"setpgroup": 0}
    os.environ.update(variables)
    defaults = (signal.SIGPIPE, signal.SIGXFSZ, *_WATCHED)
    return os.posix_spawnp(
        command[0], command, os.environ, file_actions=actions, setsigmask=(), setsigdef=defaults, **group
    )


def supervise(child: int, requests: Requests) -> int:
    """Orphans come to this process, so all have ended when it has no child."""
    group, code, kill_at = os.getpgid(child), None, None
    asked: set[int] = set()
    while True:
        count = requests.wait(_TICK_SECONDS)
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == child:
                    code = 128 + os.WTERMSIG(ended[1]) if os.WIFSIGNALED(ended[1]) else os.WEXITSTATUS(ended[1])
        except ChildProcessError:
            assert code is not None
            return code
        if not count and code is None:
            continue
        processes, is_first = descendants(), kill_at is None
        if kill_at is None:
            kill_at = time.monotonic() + (_GRACE_SECONDS if count else _LEFTOVER_SECONDS)
            if not count and (names := sorted({process.name for process in processes})):
                say(f"ending what the command has left running: {', '.join(names)}. `halay cluster ssh` ends nothing.")
        for process in processes:
            if count > 1 or time.monotonic() > kill_at:
                send(process, signal.SIGKILL)
            # A launcher passes the signal on to the ranks that it has put into groups of their own.
            elif process.pid not in asked and (process.parent == os.getpid() or (is_first and process.group == group)):
                asked.add(process.pid)
                send(process, signal.SIGHUP if process.ignores_sigterm and os.isatty(0) else signal.SIGTERM)


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"{os.uname().nodename}: {text}\n"))


def main(*words: str) -> int:
    is_led = words[0] == "--led"
    command = list(words[is_led:])
    # Without a buffer, which would take a request along.
    variables = json.loads(os.fdopen(0, "rb", buffering=0, closefd=False).readline()) if is_led else {}
    signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    modes = {descriptor: os.fstat(descriptor).st_mode for descriptor in (1, 2)}
    relays = [Relay(descriptor) for descriptor, mode in modes.items() if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)]
    requests = Requests(is_led, relays)
    try:
        child = spawn(command, variables, relays, is_led)
    except OSError as error:
        say(f"cannot run {command[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126
    for relay in relays:
        os.close(relay.inlet)
        relay.start()
    code = supervise(child, requests)
    for relay in relays:
        relay.join()
    return code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
