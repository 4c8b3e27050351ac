"""The agent that a task runs for its host. The ranks get that task's surroundings, and not the launcher's."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from halay._config import Placement
from halay._launch.agent import Agent, open_relay
from halay._launch.blame import Failure, signal_name
from halay._launch.guardian import guard
from halay._launch.order import Order
from halay._launch.processes import end_with_parent
from halay._launch.relay import Relay
from halay._linux import memfd_create

_BOOTSTRAP = "import sys; sys.path.append(sys.argv[1]); from halay._launch.tasks.agent import main; main(*sys.argv[2:])"
_LINGER_SECONDS = 30.0


class Surroundings(NamedTuple):
    """What the task tells its agent. It came by the scheduler's own means, since the link is not encrypted."""

    secret: str
    python: str
    environment: dict[str, str]
    variables: list[dict[str, str]]  # Those of each rank's own task, by local rank.


def run_agent(link: socket.socket, surroundings: Surroundings) -> None:
    """In the task. It returns when no process of the job is left on this host."""
    with open(memfd_create("halay-surroundings"), "w+") as file:
        json.dump(surroundings, file)
        file.seek(0)
        arguments = [str(Path(__file__).parents[3]), str(file.fileno()), str(os.getpid())]
        guardian = subprocess.Popen(
            [sys.executable, "-SP", "-c", _BOOTSTRAP, *arguments],
            stdin=link.fileno(),
            stdout=link.fileno(),
            pass_fds=[file.fileno()],
            start_new_session=True,
        )
    try:
        guardian.wait()
    except BaseException:
        guardian.terminate()
        guardian.wait()
        raise
    # Closing with a heartbeat unread would reset the connection, and drop the agent's last frames.
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_WR)
        link.settimeout(_LINGER_SECONDS)
        while link.recv(4096):
            pass


def main(descriptor: str, task: str) -> None:
    end_with_parent(int(task))
    with open(int(descriptor)) as file:
        surroundings = Surroundings(*json.load(file))
    guard(lambda link: _TaskAgent(open_relay(link, to_switchboard=True), surroundings).run())


class _TaskAgent(Agent):
    def __init__(self, relay: Relay, surroundings: Surroundings) -> None:
        super().__init__(relay, is_one_of_many=True)
        self._surroundings = surroundings

    def _prepare(self, order: Order) -> None:
        secret, python, environment, _ = self._surroundings
        umask = os.umask(0)
        own = order._replace(
            command=[python, *order.command[1:]],
            environment=environment | order.environment,
            secret=secret,
            input=subprocess.DEVNULL,
            folder=os.getcwd(),
            umask=umask,
        )
        super()._prepare(own)

    def _variables_for(self, placement: Placement) -> dict[str, str]:
        return self._surroundings.variables[placement.local_rank] | super()._variables_for(placement)

    def _on_stop_signal(self, number: int) -> None:
        text = f"the task on {os.uname().nodename} was cancelled or killed, or its agent got {signal_name(number)}."
        self._abort(Failure(128 + number, text))
        self._stop(number, self._grace_seconds)
