"""`boot.py SSHD_CONFIG RUNTIME DRAIN_SECONDS [SSHD_FLAG ...]` is a node's first process. The node ends with its sshd.

It prints `ready` once logins work. SIGTERM asks all processes to end, and sshd stays until they have, so that an
elastic worker can leave its job in good order.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path

_OF_A_LOGIN = re.compile(r"HOME|USER|LOGNAME|SHELL|PWD|OLDPWD|SHLVL|TERM|HOSTNAME|_")
_TICK_SECONDS = 0.05


def say(text: str) -> None:
    print(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=sys.stderr, flush=True)


def save_environment(runtime: Path) -> None:
    names = [name for name in os.environ if re.fullmatch(r"[A-Za-z_]\w*", name) and not _OF_A_LOGIN.fullmatch(name)]
    text = "".join(f"export {name}={shlex.quote(os.environ[name])}\n" for name in names)
    (runtime / "environment").write_bytes(os.fsencode(text))


def start_sshd(config: str, flags: list[str]) -> int:
    program = shutil.which("sshd", path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")
    if program is None:
        sys.exit("The image has no sshd. Install OpenSSH's server in it.")
    with contextlib.suppress(OSError):  # Only root's sshd needs it.
        os.makedirs("/run/sshd", mode=0o755, exist_ok=True)
    command = [program, "-D", "-e", "-f", config, *flags]
    return os.posix_spawn(program, command, os.environ, setsigmask=(), setsigdef=(signal.SIGPIPE, signal.SIGXFSZ))


def reap() -> dict[int, int]:
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = child[1]
    return ended


def users_processes() -> dict[int, tuple[int, bool]]:
    """For each: its parent, and whether it is a shell at a terminal, which would ignore SIGTERM."""
    found = {}
    for pid in (int(name) for name in os.listdir("/proc") if name.isdecimal()):
        with contextlib.suppress(OSError):
            head, _, tail = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")
            name, (state, parent, _, session, terminal, *_) = head.partition("(")[2], tail.split()
            if pid != os.getpid() and state != "Z" and not name.startswith("sshd"):
                found[pid] = int(parent), terminal != "0" and (int(session) == pid or name.endswith("sh"))
    return found


def drain(seconds: float) -> None:
    """A process is signalled once its parent has gone, which may pass the signal on: a second one means haste."""
    deadline, signalled = time.monotonic() + seconds, set()
    while (processes := users_processes()) and time.monotonic() < deadline:
        for pid, (parent, is_shell) in processes.items():
            if pid not in signalled and parent not in processes:
                signalled.add(pid)
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGHUP if is_shell else signal.SIGTERM)
        time.sleep(_TICK_SECONDS)
        reap()
    if processes:
        say(f"{len(processes)} processes are still there after {seconds:g} s, and are killed")
    elif signalled:
        time.sleep(0.3)  # For sshd to pass on their last words.


def main(config: str, runtime_folder: str, drain_seconds: str, *sshd_flags: str) -> int:
    if os.getpid() != 1:  # Draining would signal the processes of whoever shares the namespace.
        sys.exit("This must be the first process of a node.")
    watched = {signal.SIGTERM, signal.SIGCHLD}
    for number in watched:  # The kernel drops a signal for which the first process has no handler.
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    runtime = Path(runtime_folder)
    runtime.mkdir(mode=0o700, exist_ok=True)
    for stale in ("ready", "sshd.pid"):  # An image may have been saved from a node.
        (runtime / stale).unlink(missing_ok=True)
    save_environment(runtime)
    sshd, is_ready = start_sshd(config, list(sshd_flags)), False
    while True:
        received = signal.sigtimedwait(watched, 3600 if is_ready else 0.01)
        if received and received.si_signo == signal.SIGTERM:
            say("stopping")
            (runtime / "ready").unlink(missing_ok=True)
            drain(float(drain_seconds))
            return 0
        if (status := reap().get(sshd)) is not None:
            how = f"by signal {os.WTERMSIG(status)}" if os.WIFSIGNALED(status) else f"with {os.WEXITSTATUS(status)}"
            say(f"sshd has ended {how}")
            return 1
        if not is_ready and (runtime / "sshd.pid").exists():  # sshd writes it when it listens.
            is_ready = True
            (runtime / "ready").touch()
            say(f"{os.uname().nodename} is running")
            print("ready", flush=True)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
