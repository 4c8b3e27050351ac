"""`horovod.spark.run`: call a Python function on every rank of a job in Spark's tasks."""

import contextlib
import dataclasses
import math
import operator
import os
import socket
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TextIO, TypeVar

from halay._config import Placement
from halay._control.door import Door
from halay._control.messages import frame, new_secret
from halay._control.seating import deal_ranks
from halay._errors import notice
from halay._launch.ending import GRACE_SECONDS
from halay._launch.environment import interface_list
from halay._launch.function import RANK_MODULE, results_of
from halay._launch.heartbeat import SILENCE_VARIABLE, allowed_silence
from halay._launch.job import Destination, Job, Route, Way
from halay._launch.launcher import launch
from halay._launch.output import Output
from halay._launch.pickled_call import pack_call
from halay._launch.torchrun import job_variables
from halay.spark._executor import Invitation
from halay.spark._reception import Reception, Task
from halay.spark._stage import Stage, active_context, check_slots, runs_locally

Result = TypeVar("Result")

_START_SECONDS = 600.0


def run(
    fn: Callable[..., Result],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    start_timeout: float | None = None,
    use_mpi: bool | None = None,
    use_gloo: bool | None = None,
    extra_mpi_args: str | None = None,
    env: Mapping[str, object] | None = None,
    stdout: TextIO | None = None,
    stderr: TextIO | None = None,
    verbose: int = 1,
    nics: Collection[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    executable: str | None = None,
) -> list[Result]:
    """Call `fn(*args, **kwargs)` on `num_proc` ranks, each in a Spark task, and return the results in rank order.

    `num_proc` defaults to Spark's default parallelism. The tasks have `start_timeout` seconds to start. The ranks get
    their task's variables and `env`, and their output goes to `stdout` and `stderr` here. If a rank fails, the others
    are ended and `RuntimeError` is raised with that rank's traceback.
    """
    if not callable(fn):
        raise TypeError(f"fn must be the function to call, not {fn!r}. Pass its arguments in args.")
    if num_proc is not None and operator.index(num_proc) < 1:
        raise ValueError(f"num_proc must be 1 or more, not {num_proc}.")
    seconds = _start_seconds(start_timeout)
    variables = _variables(env or {}, nics)
    silence = allowed_silence(variables.get(SILENCE_VARIABLE, os.environ.get(SILENCE_VARIABLE)))
    route = Route([], None, None, start_seconds=seconds, silence_seconds=silence)
    context = active_context()
    size = context.defaultParallelism if num_proc is None else operator.index(num_proc)
    check_slots(context, size)
    if use_mpi or extra_mpi_args:
        notice("ignoring use_mpi and extra_mpi_args: on Spark, Halay starts the ranks and uses Gloo between hosts.")
    call = pack_call(fn, args, kwargs, path=[])
    secret, is_local = new_secret(), runs_locally(context)
    driver = "127.0.0.1" if is_local else (context.getConf().get("spark.driver.host") or "").strip("[]")

    with Door(driver if is_local else "") as door, contextlib.ExitStack() as cleanup:
        reception = Reception(door, secret)
        invitation = Invitation(driver, door.port, secret, executable and str(executable), sys.executable, variables)
        stage = cleanup.enter_context(Stage(context, size, invitation))
        cleanup.callback(reception.dismiss)
        tasks = reception.receive(stage, size, seconds)
        stage.has_all_tasks = True
        placements, route = _seat(tasks, route, secret)
        job = Job([sys.executable, "-m", RANK_MODULE], placements, job_variables(0), GRACE_SECONDS, route=route)
        job = dataclasses.replace(job, timestamps=prefix_output_with_timestamp, verbose=(verbose or 0) > 1, call=call)
        outcome = launch(job, Output(job, stdout, stderr))
    return results_of(outcome, range(size))


def _seat(tasks: Sequence[Task], route: Route, secret: str) -> tuple[list[Placement], Route]:
    """Deal out the ranks, and tell the first task of each host to run its agent."""
    dealt = deal_ranks([task.hello["host"] for task in tasks], [task.hello["hostname"] for task in tasks])
    by_rank, destinations = [tasks[index] for index, _ in dealt], []
    for index, place in dealt:
        if place.local_rank == 0:
            ranks = list(range(place.rank, place.rank + place.local_size))
            destinations.append(Destination(place.hostname, Way.TASK, ranks))
            order, link = {"variables": [by_rank[rank].hello["variables"] for rank in ranks]}, tasks[index].link
            with contextlib.suppress(OSError):  # The switchboard reports a task that has gone.
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                link.setblocking(True)
                link.sendall(frame(order, secret), socket.MSG_NOSIGNAL)
    links = [task.link.fileno() for task in by_rank]
    return [place for _, place in dealt], route._replace(destinations=destinations, task_links=links)


def _start_seconds(given: float | None) -> float:
    text = (os.environ.get("HOROVOD_SPARK_START_TIMEOUT") or _START_SECONDS) if given is None else given
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) or math.inf
    raise ValueError(f"start_timeout (HOROVOD_SPARK_START_TIMEOUT) is {text!r}. Give seconds, or 0 for no limit.")


def _variables(env: Mapping[str, object], nics: Collection[str] | None) -> dict[str, str | None]:
    variables = {name: None if value is None else str(value) for name, value in env.items()}
    if nics:
        variables["HOROVOD_GLOO_IFACE"] = interface_list(nics)
    return variables
