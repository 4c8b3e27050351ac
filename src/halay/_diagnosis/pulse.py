"""Telling a frozen process from one that is busy or starved.

A native thread in each rank answers pings. Silence is counted in the observer's own ticks, so time in which it was
itself frozen or starved doesn't count.
"""

import contextlib
import fcntl
import os
import resource
import socket
import struct
import termios
from collections.abc import Iterator
from pathlib import Path

from halay._diagnosis.sockets import Address, Peer, connect

# As in native/pulse.h.
PING, DUMP = b"p", b"d"
RANK = struct.Struct("=i")
# In place of a rank.
UNSEATED, ENDED = -1, -2

_TICK_SECONDS = 0.5
_LEAST_TICK_SECONDS = 0.05
_PROCESSES = Path("/proc")
_EXITING_FLAG = 0x4  # The kernel's PF_EXITING.
_DESCRIPTORS_TO_ANSWER = 2


def tick_seconds(limit: float) -> float:
    return max(_LEAST_TICK_SECONDS, min(_TICK_SECONDS, limit / 4))


class Pulse:
    """The observer's end of a connection to a rank's native thread."""

    def __init__(self, peer: Peer) -> None:
        self._socket, self.pid = peer
        self._socket.setblocking(False)
        self.silent_ticks = 0
        self.has_ended = self._has_answered = False
        self.rank: int | None = None
        self._ping()

    def tick(self) -> None:
        try:
            answer = self._socket.recv(4096)
        except BlockingIOError:
            self.silent_ticks = 0 if self._has_excuse() else self.silent_ticks + 1
        except OSError:
            self.has_ended = True
        else:
            self.silent_ticks, self.has_ended, self._has_answered = 0, not answer, True
            self.rank = read_rank(answer)
            self._drain()
        self._ping()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # A forked child may hold a copy.
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _drain(self) -> None:
        """A rank that thaws answers all its old pings, which say nothing about later."""
        with contextlib.suppress(OSError):
            while self._socket.recv(4096):
                pass

    def _ping(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.send(PING, socket.MSG_NOSIGNAL)

    def _has_excuse(self) -> bool:
        if self._socket.family == socket.AF_UNIX:
            return could_answer_later(self.pid) or (not self._has_answered and lacks_descriptors(self.pid))
        # The other host's kernel has not acknowledged the last ping, so it is the network that is silent.
        return any(fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)))


def find_pulse(address: Address) -> Pulse | None:
    return Pulse(peer) if (peer := connect(address.pulse)) else None


def read_rank(answer: bytes) -> int | None:
    rank: int = RANK.unpack_from(answer)[0] if len(answer) >= RANK.size else UNSEATED
    return rank if rank >= 0 else None


def could_answer_later(pid: int) -> bool:
    """Whether a silent process waits for a core, or is on its way out, which takes long for a large one."""
    if not pid:
        return False
    threads = list(_threads(pid))
    if any(state == "R" for state, _ in threads) or all(flags & _EXITING_FLAG for _, flags in threads):
        return True
    with contextlib.suppress(OSError):
        return b"CoreDumping:\t1" in (_PROCESSES / f"{pid}/status").read_bytes()
    return True


def is_stopped(pid: int) -> bool:
    """By a signal or a debugger. It is all that can be told of a process that has not imported Halay."""
    states = {state for state, _ in _threads(pid)}
    return bool(states) and states <= {"T", "t"}


def lacks_descriptors(pid: int) -> bool:
    """Whether a process that runs has too few left to take a call."""
    with contextlib.suppress(OSError):
        limit, _ = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        used = sum(int(name) < limit for name in os.listdir(_PROCESSES / f"{pid}/fd"))
        return limit - used < _DESCRIPTORS_TO_ANSWER and not is_stopped(pid)
    return False


def _threads(pid: int) -> Iterator[tuple[str, int]]:
    """The state and the flags of each."""
    with contextlib.suppress(OSError):
        for task in (_PROCESSES / f"{pid}/task").iterdir():
            with contextlib.suppress(OSError, IndexError):
                fields = (task / "stat").read_bytes().rpartition(b") ")[2].split()
                yield fields[0].decode(), int(fields[6])
