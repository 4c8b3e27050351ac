"""JupyterLab on a launcher node. It listens on a Unix socket there, and SSH brings that to a port of this machine."""

import os
import socket
import subprocess
import tempfile
import threading
import time
from typing import NamedTuple

from halay._cluster import access, kit, operations
from halay._cluster.errors import ClusterError

_FORWARD_SECONDS = 30


class Lab(NamedTuple):
    port: int
    token: str


class _Tunnel(NamedTuple):
    client: subprocess.Popen[bytes]
    lab: Lab

    def close(self) -> None:
        self.client.terminate()
        self.client.communicate()


class Labs:
    """The tunnels of one console. They end with it, even if it is killed, and JupyterLab goes on."""

    def __init__(self, address: str) -> None:
        self._address = address  # The IP address to listen on.
        self._tunnels: dict[str, _Tunnel] = {}
        self._locks: dict[str, threading.Lock] = {}

    def open(self, name: str) -> Lab:
        """Start JupyterLab unless it runs."""
        status = operations.show(name)
        with self._locks.setdefault(name, threading.Lock()):
            server = access.call(status, "jupyter.py", kit.RUNTIME, kit.LOGIN)
            if tunnel := self._tunnels.pop(name, None):
                if tunnel.client.poll() is None and tunnel.lab.token == server["token"]:
                    self._tunnels[name] = tunnel
                    return tunnel.lab
                tunnel.close()
            lab = Lab(self._free_port(), server["token"])
            forward = ["-L", f"[{self._address}]:{lab.port}:{server['socket']}", "-o", "ExitOnForwardFailure=yes"]
            login = access.ssh_command(status.cluster.spec, access.running_node(status), ["-T", *forward])
            self._tunnels[name] = _Tunnel(_forward(login), lab)
            return lab

    def close(self) -> None:
        while self._tunnels:
            self._tunnels.popitem()[1].close()

    def _free_port(self) -> int:
        with socket.socket(socket.AF_INET6 if ":" in self._address else socket.AF_INET) as probe:
            probe.bind((self._address, 0))
            return int(probe.getsockname()[1])


def _forward(login: list[str]) -> subprocess.Popen[bytes]:
    # The client listens before it runs the command. When this process ends, so does the command's input, and the
    # command then ends its sshd, which would otherwise wait for the browser's connections.
    command = [*login, "echo forwarding; cat > /dev/null; kill $PPID"]
    with tempfile.TemporaryFile() as output:
        client = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True)
        deadline = time.monotonic() + _FORWARD_SECONDS
        while True:
            has_ended = client.poll() is not None
            said = os.pread(output.fileno(), 1 << 16, 0).decode(errors="replace")
            if has_ended or time.monotonic() > deadline:
                client.kill()
                client.communicate()
                raise ClusterError(f"Cannot bring JupyterLab's port to this machine. {said.strip()}")
            if "forwarding" in said.splitlines():
                return client
            time.sleep(0.02)
