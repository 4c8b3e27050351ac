"""`tether.py COMMAND...` runs a command that outlives neither its caller nor this process.

sshd lets a command run on when the client is gone. Here that, like SIGTERM, asks the command's process group to end. A
second SIGTERM kills it. Whatever the command leaves in its group ends with it.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time

# A launcher gives its ranks a minute to write a checkpoint.
_GRACE_SECONDS = 65
_LEFTOVER_SECONDS = 3
_TICK_SECONDS = 0.1
_WATCHED = {signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGCHLD}


def signal_group(group: int, number: int) -> bool:
    with contextlib.suppress(OSError):
        os.killpg(group, number)
        return True
    return False


def main(*command: str) -> int:
    caller = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    try:
        defaults = (signal.SIGPIPE, signal.SIGXFSZ, *_WATCHED)
        child = os.posix_spawnp(command[0], command, os.environ, setpgroup=0, setsigmask=(), setsigdef=defaults)
    except OSError as error:
        print(f"{os.uname().nodename} cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
    code: int | None = None
    kill_at: float | None = None
    while code is None or signal_group(child, 0):
        received = signal.sigtimedwait(_WATCHED, _TICK_SECONDS if code is None else 0.01)
        is_asked = received is not None and received.si_signo != signal.SIGCHLD
        if code is None and (ended := os.waitpid(child, os.WNOHANG))[0]:
            code = 128 + os.WTERMSIG(ended[1]) if os.WIFSIGNALED(ended[1]) else os.WEXITSTATUS(ended[1])
        if kill_at is None:
            if is_asked or code is not None or os.getppid() != caller:
                kill_at = time.monotonic() + (_GRACE_SECONDS if code is None else _LEFTOVER_SECONDS)
                signal_group(child, signal.SIGTERM)
        elif is_asked or time.monotonic() > kill_at:
            signal_group(child, signal.SIGKILL)
            return 128 + signal.SIGKILL if code is None else code
    return code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
