"""Where the tasks call the driver."""

import contextlib
import select
import socket
from typing import NamedTuple

from halay._control.door import Door
from halay._control.messages import Message
from halay._control.patience import TICK_SECONDS
from halay._errors import notice
from halay._launch.queueing import WaitForRoom
from halay._version import VERSION
from halay.spark._executor import DOOR_NAME
from halay.spark._stage import Stage


class Task(NamedTuple):
    hello: Message
    link: socket.socket


class Reception:
    """Spark may start a second attempt at a task at any time. Once all are in, such a one only waits for the end."""

    def __init__(self, door: Door, secret: str) -> None:
        self._door = door
        self._links = contextlib.ExitStack()
        self._is_over = False
        door.open(secret, DOOR_NAME, self._turn_away)

    def receive(self, stage: Stage, size: int, seconds: float) -> list[Task]:
        """A task for each index."""
        tasks: dict[int, Task] = {}
        wait = WaitForRoom()
        while len(tasks) < size or _drop_ended(tasks):
            if caller := self._door.take(TICK_SECONDS):
                task = Task(caller[0], self._links.enter_context(caller[1]))
                _check_version(task.hello)
                tasks[task.hello["index"]] = task
            elif not stage.is_running:
                raise RuntimeError(
                    "The Spark job ended before all its tasks had started. Unless it was cancelled, check that every "
                    f"executor's Python has Halay {VERSION}. Spark says:\n{stage.describe_error()}"
                )
            state = f"{len(tasks)} of {size} Spark tasks have started after {wait.seconds:.0f} s"
            if wait.seconds >= seconds and len(tasks) < size:
                raise TimeoutError(
                    f"Only {state}, and each rank needs a task slot of its own. Lower num_proc, add or free executors, "
                    "or give them more time with start_timeout (HOROVOD_SPARK_START_TIMEOUT)."
                )
            if wait.take_notice():
                notice(f"{state}. The job waits for free task slots.")
        return [tasks[index] for index in range(size)]

    def dismiss(self) -> None:
        """Let every task end, and those that are still to call."""
        self._is_over = True
        self._turn_away()
        self._links.close()

    def _turn_away(self) -> None:
        while self._is_over and (caller := self._door.take(0)):
            caller[1].close()


def _drop_ended(tasks: dict[int, Task]) -> bool:
    """A task that waits sends nothing, so a link that can be read has been closed."""
    poller = select.poll()
    for task in tasks.values():
        poller.register(task.link, select.POLLIN)
    ended = {descriptor for descriptor, _ in poller.poll(0)}
    for index in [index for index, task in tasks.items() if task.link.fileno() in ended]:
        del tasks[index]
    return bool(ended)


def _check_version(hello: Message) -> None:
    if hello["halay"] != VERSION:
        raise RuntimeError(
            f"{hello['hostname']} has Halay {hello['halay']}, but the driver has {VERSION}. Install one version."
        )
