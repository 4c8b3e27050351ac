"""Opening the connections of a job, many at a time."""

import collections
import resource
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from halay._launch.blame import Failure
from halay._launch.client import DESCRIPTORS_EACH, ClientConnection
from halay._launch.connection import Connection, HostError
from halay._launch.job import Destination, Route, Way
from halay._launch.login import agent_script
from halay._launch.order import Order
from halay._launch.ways import client_command

# A thousand key exchanges at once would starve each other until they timed out.
_CALLS_AT_ONCE = 128
_THREADS = 8
_SPARE_DESCRIPTORS = 64
_MISSING_CLIENT = {
    Way.SSH: "Install OpenSSH's client.",
    Way.SRUN: "Put Slurm's commands on the PATH, or unset SLURM_JOB_ID to start through SSH.",
}


class DialError(HostError):
    """No further host can be called."""


class Dialer:
    def __init__(self, route: Route, order: Order, local_input: int) -> None:
        self._route = route
        self._local_input = local_input
        module = "halay._launch.elastic.agent" if route.elasticity else "halay._launch.guardian"
        self._script = agent_script(sys.executable, order.folder, order.environment, module)
        _make_room_for(len(route.destinations))
        # Making a command may run a program, which must not hold up the heartbeats.
        self._threads = ThreadPoolExecutor(_THREADS)
        self._waiting: collections.deque[tuple[Destination, Future[list[str]]]] = collections.deque()
        for destination in route.destinations:
            self._enqueue(destination)

    @property
    def is_done(self) -> bool:
        return not self._waiting

    def call(self, destination: Destination, connected: int) -> None:
        """Add a host to those that wait. `connected` is the number of connections that there are."""
        _make_room_for(connected + len(self._waiting) + 1)
        self._enqueue(destination)

    def dial(self, unanswered: int) -> Iterator[Connection]:
        """The calls that can begin now."""
        for _ in range(min(_THREADS, _CALLS_AT_ONCE - unanswered)):
            if not self._waiting or not self._waiting[0][1].done():
                return
            destination, command = self._waiting.popleft()
            yield self._connect(destination, command.result())

    def give_up(self) -> None:
        self._waiting.clear()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _enqueue(self, destination: Destination) -> None:
        self._waiting.append((destination, self._threads.submit(client_command, destination, self._route.identity)))

    def _connect(self, destination: Destination, command: list[str]) -> Connection:
        way = destination.way
        try:
            connection = ClientConnection(destination, command, [self._local_input] * (way is Way.LOCAL))
        except OSError as error:
            advice = _MISSING_CLIENT.get(way, "") if error.filename else "Raise `ulimit -u` or `ulimit -n`."
            text = f"cannot run {command[0]} to reach {destination.name}: {error.strerror}. {advice}"
            raise DialError(Failure(1, text)) from None
        connection.channel.send(self._script)
        return connection


def _make_room_for(hosts: int) -> None:
    """No more than is needed, because srun hands this process's limits on to the ranks."""
    needed = DESCRIPTORS_EACH * hosts + _SPARE_DESCRIPTORS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if needed > hard:
        who = f"{hosts} hosts need" if hosts > 1 else "the job needs"
        text = f"{who} {needed} open files, but the limit is {hard}. Have `ulimit -Hn` raised."
        raise DialError(Failure(1, text))
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, needed), hard))
