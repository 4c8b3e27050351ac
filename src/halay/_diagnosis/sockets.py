"""The names under which jobs and ranks answer. They are abstract Unix sockets: no port, and gone with their process."""

import contextlib
import hashlib
import math
import os
import re
import socket
import struct
from typing import NamedTuple

_CREDENTIALS = struct.Struct("iII")


class Address(NamedTuple):
    """Of a rank's two sockets. A process takes them when it imports Halay.

    That may be the parent of the one that calls init(), which then answers as the *heir*, and is preferred.
    """

    job: str
    number: int  # The rank that its launcher gave it, or its number as a worker.
    is_heir: bool = False

    @property
    def voice(self) -> str:
        """Answered in Python."""
        return _name(f"rank-{self.job}-{self.number}-{self.is_heir:d}")

    @property
    def pulse(self) -> str:
        """Answered without the GIL."""
        return f"{self.voice}-pulse"


class Peer(NamedTuple):
    socket: socket.socket
    pid: int  # 0 if it lies outside this process's namespace.


def job_name(key: str) -> str:
    return hashlib.sha256(os.fsencode(key)).hexdigest()[:16]


def desk_name(job: str) -> str:
    return _name(f"desk-{job}")


def listen(name: str) -> socket.socket:
    with contextlib.ExitStack() as on_error:
        listener = on_error.enter_context(_new_socket())
        listener.bind(f"\0{name}")
        listener.listen(socket.SOMAXCONN)
        on_error.pop_all()
    return listener


def accept_all(listener: socket.socket, at_most: float = math.inf) -> list[socket.socket]:
    """This user's callers that are queued."""
    callers: list[socket.socket] = []
    with contextlib.suppress(OSError):
        while len(callers) < at_most:
            connection, _ = listener.accept()
            if peer := _if_same_user(connection):
                callers.append(peer.socket)
    return callers


def connect(name: str) -> Peer | None:
    """It never blocks, and succeeds even if the process is frozen. None unless a process of this user listens."""
    connection = _new_socket()
    if connection.connect_ex(f"\0{name}"):
        connection.close()
        return None
    return _if_same_user(connection)


def list_desks() -> set[str]:
    return set(_listed("desk-([0-9a-f]+)"))


def list_numbers() -> dict[str, set[int]]:
    """The ranks of this host, by job."""
    jobs: dict[str, set[int]] = {}
    for job, _, number in (found.partition("-") for found in _listed(r"rank-([0-9a-f]+-\d+)-[01]")):
        jobs.setdefault(job, set()).add(int(number))
    return jobs


def _listed(pattern: str) -> list[str]:
    with open("/proc/net/unix", errors="replace") as table:
        return re.findall(f" @{_name(pattern)}$", table.read(), re.MULTILINE)


def _name(rest: str) -> str:
    return f"halay-{os.geteuid()}-{rest}"


def _new_socket() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.setblocking(False)
    return connection


def _if_same_user(connection: socket.socket) -> Peer | None:
    pid, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if user == os.geteuid():
        return Peer(connection, pid)
    connection.close()
    return None
