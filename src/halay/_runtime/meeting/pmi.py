"""Seats under MPICH's mpiexec where mpi4py is of no use, by way of the PMI-1 socket that it gives each process.

That socket's exchange involves every process and has no time limit. So it is used once, to share a secret and say who
is where, and the ranks then meet at a port.
"""

import atexit
import contextlib
import dataclasses
import os
import socket
from collections.abc import Sequence

from halay._config import Settings
from halay._control.messages import new_secret
from halay._control.patience import TICK_SECONDS, StartWatch
from halay._control.seating import Card, Seat
from halay._errors import HorovodInternalError, notice
from halay._runtime.meeting import port
from halay._transport import exit_status

# A value may have 1,024 characters.
_MOST_ADDRESSES = 16


class _Line:
    def __init__(self, settings: Settings) -> None:
        self.owner = os.getpid()
        self._settings = settings
        self._socket = socket.socket(fileno=os.dup(int(settings.launcher_variables["PMI_FD"])))
        self._socket.settimeout(TICK_SECONDS)
        self.has_shared = False
        self.ask("init", pmi_version=1, pmi_subversion=1)
        self._store = self.ask("get_my_kvsname")["kvsname"]

    def put(self, key: str, value: str) -> None:
        self.ask("put", kvsname=self._store, key=f"halay-{key}", value=value)

    def get(self, key: str) -> str:
        return self.ask("get", kvsname=self._store, key=f"halay-{key}")["value"]

    def tell(self, command: str, **fields: object) -> None:
        request = " ".join(f"{name}={value}" for name, value in {"cmd": command, **fields}.items())
        self._socket.sendall(f"{request}\n".encode(), socket.MSG_NOSIGNAL)

    def ask(self, command: str, **fields: object) -> dict[str, str]:
        self.tell(command, **fields)
        watch, line = StartWatch(self._settings, "init()"), b""
        while not line.endswith(b"\n"):
            try:
                if not (data := self._socket.recv(4096)):
                    raise ConnectionResetError("mpiexec has closed its connection to this rank")
                line += data
            except TimeoutError:
                if watch.is_due():
                    watch.complain("all of mpiexec's other processes")
        answer = {name: value for name, _, value in (word.partition("=") for word in line.decode().split())}
        if answer.get("rc", "0") != "0":
            raise HorovodInternalError(
                f"init(): mpiexec answered {command!r} with {line.decode().strip()!r}. If mpi4py works on only some "
                "of the hosts, install it on all."
            )
        return answer


_line: _Line | None = None


def is_offered(settings: Settings) -> bool:
    """A wrapper script may have closed the descriptor and left the variable."""
    try:
        return os.readlink(f"/proc/self/fd/{settings.launcher_variables['PMI_FD']}").startswith("socket:")
    except (KeyError, OSError):
        return False


def sign_on(settings: Settings, remark: str = "") -> _Line:
    """From now on, mpiexec ends the job if this process fails. `remark` is printed the first time."""
    global _line
    if _line is None:
        _line = _Line(settings)
        exit_status.watch()
        if remark:
            notice(remark)
    return _line


def take_seat(settings: Settings, among: Sequence[int], card: Card, occasion: str) -> tuple[Settings, Seat]:
    line, rank = sign_on(settings), settings.placement.rank
    if not line.has_shared:
        ips = [address.ip for address in sorted(card.addresses, key=lambda address: address.is_loopback)]
        line.put(str(rank), ",".join([card.hostname, *ips[:_MOST_ADDRESSES]]))
        if rank == 0:
            line.put("secret", new_secret())
        line.ask("barrier_in")
        line.has_shared = True
    settings = dataclasses.replace(settings, secret=f"{settings.secret}/{line.get('secret')}")
    # Only the secret sets this job apart and is the same on every host.
    first, name = among[0] if among else 0, f"{settings.secret}/{occasion}"
    if rank == first:
        return settings, port.chair(settings, among, card, name)
    hostname, *ips = line.get(str(first)).split(",")
    addresses = [hostname] if port.resolves(hostname) else ips
    return settings, port.attend(settings, among, card, name, f"rank {first} ({hostname})", addresses)


@atexit.register  # On import, so that it runs after the session's end.
def _sign_off() -> None:
    if _line is None or _line.owner != os.getpid():
        return
    with contextlib.suppress(OSError):
        if status := exit_status.status():
            exit_status.prepare_to_abort()
            _line.tell("abort", exitcode=status)
        else:
            _line.ask("finalize")
