"""The switchboard of a job whose tasks have called the launcher. It inherits their connections."""

import contextlib
import functools
import socket
from collections.abc import Iterator

from halay._launch.blame import Failure
from halay._launch.connection import SLOW_HOST, Connection, HostError, Phase
from halay._launch.job import Route
from halay._launch.link import Frame
from halay._launch.switchboard import Switchboard, serve

_TASK_ENDED = "It was cancelled or preempted, or its executor is lost. The executor's log may say more."


def main(link: int) -> None:
    serve(link, TaskSwitchboard)


class TaskSwitchboard(Switchboard):
    def _make_dialer(self) -> "_Answerer":
        for destination in self._route.destinations:
            for rank in destination.ranks[1:]:
                on_hang_up = functools.partial(self._lose_task, destination.name, rank)
                self._multiplexer.watch(self._route.task_links[rank], on_hang_up)
        return _Answerer(self._route)

    def _lose_task(self, host: str, rank: int) -> None:
        """Such a task says nothing, so this is its hang-up. Its rank would run on in room that is no longer ours."""
        self._multiplexer.forget(self._route.task_links[rank])
        self._coordinator.abort(Failure(1, f"the task of rank {rank} ({host}) has ended. {_TASK_ENDED}"))


class _Answerer:
    """In place of a `Dialer`: the calls have been made already."""

    def __init__(self, route: Route) -> None:
        self._waiting = [
            _TaskConnection(each, socket.socket(fileno=route.task_links[each.ranks[0]]))
            for each in route.destinations[::-1]
        ]

    @property
    def is_done(self) -> bool:
        return not self._waiting

    def dial(self, unanswered: int) -> Iterator[Connection]:
        while self._waiting:
            yield self._waiting.pop()

    def give_up(self) -> None:
        self._waiting.clear()


class _TaskConnection(Connection):
    """It has no client process. The agent's first heartbeat is its greeting."""

    def read(self) -> list[Frame]:
        try:
            return super().read()
        except OSError as error:  # Unlike a client's pipe, TCP can time out or lose its route.
            raise HostError(Failure(1, f"lost {self.destination.name}: {error.strerror}.")) from None

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):  # The launcher holds the connection too.
            self._socket.shutdown(socket.SHUT_RDWR)
        super().hang_up()

    def explain_end(self) -> Failure:
        return Failure(1, f"lost {self.destination.name}: its task has hung up. {_TASK_ENDED}")

    def explain_silence(self, seconds: float) -> Failure:
        if self.phase is Phase.RUNNING:
            advice = "It is down or frozen, or the network is cut. To wait longer, set HOROVOD_GLOO_TIMEOUT_SECONDS."
        else:
            advice = f"{self.explain_delay()} Allow more time with start_timeout."
        return Failure(1, f"lost {self.destination.name}: it has been silent for {seconds:g} s. {advice}")

    def explain_delay(self) -> str:
        return SLOW_HOST

    def _after_greeting(self, data: bytes) -> bytes:
        if data:
            self.phase = Phase.CHECKING
        return data
