"""One rank of a contestant. It sleeps until the benchmark asks for a measurement."""

import json
import os
import queue
import shutil
import socket
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from halay._bench.rank import Unsupported, WrongResult, socket_in
from halay._bench.rank.allreduce import time_allreduce
from halay._bench.rank.backends import BACKENDS, Backend
from halay._bench.rank.blocks import Blocks
from halay._bench.rank.lockstep import Lockstep

if TYPE_CHECKING:
    from halay._bench.rank.collectives import TimedCall


class Tasks:
    """What `Job.ask` can ask for."""

    _blocks: Blocks
    _call: "TimedCall"

    def __init__(self, backend: Backend, lockstep: Lockstep) -> None:
        self._backend = backend
        self._lockstep = lockstep

    def time_allreduce(self, size: int, calls: int, batches: int) -> list[float]:
        return time_allreduce(self._backend, self._lockstep, size, calls, batches)

    def prepare_collective(self, name: str, size: int) -> None:
        from halay._bench.rank.collectives import TimedCall

        self._call = TimedCall(name, size, self._backend.rank, self._backend.size, self._lockstep)

    def time_collective(self, calls: int, batches: int) -> list[float]:
        return self._call.time(calls, batches)

    def prepare_training(self, part: str, model: str) -> tuple[bool, str]:
        """Whether the contestant is ready, and a remark on how it trains or why it can't."""
        try:
            self._blocks = self._backend.prepare_training(part, model, self._lockstep)
        except Unsupported as reason:
            return False, str(reason)
        return True, self._blocks.remark

    def time_training(self, steps: int, together: bool) -> float:
        return self._blocks.time_together(steps) if together else self._blocks.time_alone(steps)

    def check_training(self) -> None:
        self._blocks.check_weights()


def main(backend_name: str, folder: Path) -> None:
    connection = socket.socket(socket.AF_UNIX)
    with socket_in(folder) as address:
        connection.connect(address)
    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, requests, folder), daemon=True).start()

    backend = BACKENDS[backend_name](folder)
    tasks = Tasks(backend, Lockstep(folder / "counters", backend.rank, backend.size))
    answer: dict[str, Any] = {"result": backend.size}
    while True:
        connection.sendall(json.dumps(answer).encode() + b"\n")
        request = requests.get()
        if request["task"] == "finish":
            backend.finish()
            return
        try:
            answer = {"result": getattr(tasks, request["task"])(**request["arguments"])}
        except WrongResult as error:
            answer = {"wrong": f"on rank {backend.rank}, {error}"}


def _listen(connection: socket.socket, requests: "queue.SimpleQueue[dict[str, Any]]", folder: Path) -> None:
    """On its own thread, so that the rank ends with the benchmark even in the middle of a collective."""
    try:
        for line in connection.makefile("rb"):
            requests.put(json.loads(line))
    finally:
        shutil.rmtree(folder, ignore_errors=True)  # the benchmark can't, if it was killed
        os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
