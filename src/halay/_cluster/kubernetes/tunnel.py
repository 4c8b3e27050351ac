"""`python -m halay._cluster.kubernetes.tunnel HALAY_HOME CLUSTER NODE` is SSH's ProxyCommand.

It joins its input and output to the node's sshd, by the API server's port-forward.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
from typing import Any

from halay._cluster import store
from halay._cluster.errors import ClusterError
from halay._cluster.kubernetes.api import Api
from halay._cluster.kubernetes.kubeconfig import find_target
from halay._cluster.kubernetes.manifests import SSH_PORT

_CHUNK_BYTES = 1 << 16
_CONNECT_SECONDS = 30


def main(home: str, name: str, node: str) -> None:
    os.environ["HALAY_HOME"] = home
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, lambda *_: sys.exit(0))  # SSH's farewell. The kubeconfig's keys may lie in files.
    from_client = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # A credential plugin inherits it.
    cluster = store.read(name)
    api = Api(find_target(cluster.spec, cluster.details))
    threading.excepthook = _end_with_connection
    forward = _connect(api, node)
    remote = forward.socket(SSH_PORT)
    threading.Thread(target=_send, args=(from_client, remote), daemon=True).start()
    with contextlib.suppress(ConnectionError), open(1, "wb", closefd=False) as to_client:
        while data := remote.recv(_CHUNK_BYTES):
            to_client.write(data)
            to_client.flush()
    if said := forward.error(SSH_PORT):
        raise ClusterError(f"Kubernetes cannot forward to the sshd of {node}: {said}. See its log.")


def _connect(api: Api, node: str) -> Any:
    """The client sets no time limit on a WebSocket. SSH has one, but may have been killed."""

    def give_up(*_: object) -> None:
        raise TimeoutError(f"no answer within {_CONNECT_SECONDS} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, _CONNECT_SECONDS, _CONNECT_SECONDS)  # The client may swallow one.
    try:
        return api.forward(node, SSH_PORT)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _end_with_connection(failure: threading.ExceptHookArgs) -> None:
    """If the connection is reset, the client's thread dies and leaves its socket open."""
    print(f"halay: The connection to Kubernetes has broken ({failure.exc_value}).", file=sys.stderr, flush=True)
    os._exit(1)


def _send(from_client: int, remote: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(from_client, _CHUNK_BYTES):
            remote.sendall(data)
    with contextlib.suppress(OSError):
        remote.shutdown(socket.SHUT_RDWR)  # The client has gone, so this ends the other direction too.


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except ClusterError as error:
        sys.exit(f"halay: {error}")
