"""Starts an agent's ranks, each with its pipes to the launcher."""

import contextlib
import os
import subprocess
from collections.abc import Mapping

from halay._config import COLLECTED_VARIABLE, COLLECTOR_VARIABLE
from halay._launch.environment import CALL_VARIABLE
from halay._launch.link import Kind
from halay._launch.order import Order
from halay._launch.processes import Spawner
from halay._launch.relay import Relay
from halay._linux import memfd_create


class Starter:
    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._spawner = Spawner()
        self._call: int | None = None  # The descriptor of the pickled call, which all ranks read.

    def add_to_call(self, piece: bytes) -> None:
        if self._call is None:
            self._call = memfd_create("halay-call")
        with open(self._call, "ab", closefd=False) as file:
            file.write(piece)

    def start(self, order: Order, environment: Mapping[str, str], rank: int) -> "subprocess.Popen[bytes]":
        with contextlib.ExitStack() as childs_ends:

            def open_pipe(kind: Kind) -> int:
                childs_ends.callback(os.close, pipe := self._relay.open_pipe(kind, rank))
                return pipe

            stdout, stderr = open_pipe(Kind.STDOUT), open_pipe(Kind.STDERR)
            variables, inherited = dict(environment), []
            if self._call is not None:
                inherited += [self._call, result := open_pipe(Kind.RESULT)]
                variables[CALL_VARIABLE] = f"{self._call},{result}"
            if COLLECTED_VARIABLE in environment and not order.is_mpirun:
                inherited.append(timing := open_pipe(Kind.TIMING))
                variables[COLLECTOR_VARIABLE] = f"{timing},{os.fstat(timing).st_ino}"
            stdin = order.input if rank == 0 else subprocess.DEVNULL
            if stdin is None:
                childs_ends.callback(os.close, stdin := self._relay.open_input())
            return self._spawner.spawn(order.command, variables, (stdin, stdout, stderr), inherited)
