"""JupyterLab on a launcher node. It listens on a Unix socket there, and SSH brings that to a port of this machine."""

import contextlib
import os
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from halay._cluster import access, kit, operations
from halay._cluster.errors import ClusterError
from halay._cluster.model import Status

_FORWARD_SECONDS = 30


@dataclass(frozen=True)
class Lab:
    port: int
    token: str


class _Tunnel(NamedTuple):
    client: subprocess.Popen[bytes]
    lab: Lab


class Labs:
    """The tunnels of one console. They end with it, even if it is killed, and JupyterLab goes on."""

    def __init__(self, address: str, first_port: int) -> None:
        """Each takes the next free port, so that a user on another machine knows which to forward."""
        self._address = address  # The IP address to listen on.
        self._first_port = first_port
        self._tunnels: dict[str, _Tunnel] = {}
        self._locks: dict[str, threading.Lock] = {}

    def open(self, name: str) -> Lab:
        """Start JupyterLab unless it runs."""
        status = operations.show(name)
        with self._locks.setdefault(name, threading.Lock()):
            server = access.call(status, "jupyter.py", kit.RUNTIME, kit.LOGIN)
            if tunnel := self._tunnels.get(name):
                if tunnel.client.poll() is None and tunnel.lab.token == server["token"]:
                    return tunnel.lab
                _end(tunnel.client)
            for port in self._free_ports():
                if client := _forward(status, f"[{self._address}]:{port}:{server['socket']}"):
                    self._tunnels[name] = tunnel = _Tunnel(client, Lab(port, server["token"]))
                    return tunnel.lab
            raise ClusterError(f"No port from {self._first_port} up is free. Give the console a lower --port.")

    def close(self) -> None:
        while self._tunnels:
            _end(self._tunnels.popitem()[1].client)

    def _free_ports(self) -> Iterator[int]:
        family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
        for port in range(self._first_port, 1 << 16):
            with contextlib.suppress(OSError):
                socket.create_server((self._address, port), family=family).close()
                yield port


def _forward(status: Status, forwarding: str) -> subprocess.Popen[bytes] | None:
    """None if another program has taken the port meanwhile."""
    options = ["-T", "-L", forwarding, "-o", "ExitOnForwardFailure=yes", "-o", "BatchMode=yes"]
    login = access.ssh_command(status.cluster.spec, access.running_node(status), options)
    # The client listens before it runs the command. When this process ends, so does the command's input, and the
    # command then ends its sshd, which would otherwise wait for the browser's connections.
    command = [*login, "echo; echo forwarding; cat > /dev/null; kill $PPID"]
    with tempfile.TemporaryFile() as output:
        client = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True)
        deadline = time.monotonic() + _FORWARD_SECONDS
        while True:
            has_ended = client.poll() is not None
            said = os.pread(output.fileno(), 1 << 16, 0).decode(errors="replace")
            if has_ended or time.monotonic() > deadline:
                _end(client)
                if "cannot listen to port" in said:
                    return None
                why = said.strip() or f"The launcher node has not answered within {_FORWARD_SECONDS} s. See its log."
                raise ClusterError(f"Cannot bring JupyterLab's port to this machine. {why}")
            if "forwarding" in said.splitlines():
                return client
            time.sleep(0.02)


def _end(client: subprocess.Popen[bytes]) -> None:
    client.kill()
    client.wait()
    assert client.stdin is not None
    client.stdin.close()
