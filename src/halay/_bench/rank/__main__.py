"""One rank of a contestant. It sleeps until the benchmark asks for a measurement."""

import contextlib
import fcntl
import json
import os
import queue
import select
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from halay._bench.rank import socket_in
from halay._bench.rank.lockstep import Lockstep
from halay._bench.rank.tasks import BACKENDS, Tasks


def main(backend_name: str, folder: Path) -> None:
    connection = socket.socket(socket.AF_UNIX)
    with socket_in(folder) as address:
        connection.connect(address)
    _wake_on_news(connection)
    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, requests, folder), daemon=True).start()

    backend = BACKENDS[backend_name](folder)
    tasks = Tasks(backend, Lockstep(folder / "counters", backend.rank, backend.size))
    answer: dict[str, Any] = {"result": backend.size}
    while True:
        with contextlib.suppress(OSError):  # the benchmark has ended, and `_listen` must get to clean up
            connection.sendall(json.dumps(answer).encode() + b"\n")
        request = requests.get()
        if request["task"] == "finish":
            backend.finish()
            return
        answer = tasks.answer(request)


def _wake_on_news(connection: socket.socket) -> None:
    """A rank that the benchmark has stopped between turns must still notice that the connection has ended."""
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGCONT)
    fcntl.fcntl(connection, fcntl.F_SETFL, fcntl.fcntl(connection, fcntl.F_GETFL) | os.O_ASYNC)


def _lines(connection: socket.socket) -> Iterator[bytes]:
    """Waits in `poll`: Linux sends no signal while a thread waits in `recv`, even one that is about to stop."""
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    rest = b""
    while poller.poll() and (received := connection.recv(1 << 16)):
        *lines, rest = (rest + received).split(b"\n")
        yield from lines


def _listen(connection: socket.socket, requests: "queue.SimpleQueue[dict[str, Any]]", folder: Path) -> None:
    """On its own thread, so that the rank ends with the benchmark even in the middle of a collective."""
    try:
        for line in _lines(connection):
            requests.put(json.loads(line))
    finally:
        shutil.rmtree(folder, ignore_errors=True)  # the benchmark can't, if it was killed
        os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
