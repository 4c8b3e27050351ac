"""What each Spark task does. It succeeds even if its rank fails, so that Spark never runs the function twice."""

import os
import socket
import sys
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pyspark import TaskContext

from halay._control.addresses import network_identity
from halay._control.door import call
from halay._control.messages import Message, StreamReader
from halay._launch.tasks.agent import Surroundings, run_agent
from halay._launch.torchrun import without_outer_job
from halay._version import VERSION

DOOR_NAME = "spark"
GPUS_VARIABLE = "HALAY_SPARK_GPUS"
# Some platforms give each task its own.
_OF_A_TASK = ("CUDA_VISIBLE_DEVICES",)


class Invitation(NamedTuple):
    """It travels with the task, and so is encrypted if Spark's own traffic is."""

    driver: str
    port: int
    secret: str
    executable: str | None
    drivers_python: str
    variables: Mapping[str, str | None]  # None unsets one.


def serve(invitation: Invitation, index: int, rows: Iterable[object]) -> list[object]:
    with _call_driver(invitation, index) as link:
        link.settimeout(None)
        reader = StreamReader()
        try:
            while (order := reader.read(link, invitation.secret)) is None:
                pass
        except ConnectionError:  # The job has ended. This task has only kept the room for its rank.
            return []
        environment = rank_environment(invitation, os.environ, sys.path)
        run_agent(link, Surroundings(invitation.secret, _choose_python(invitation), environment, order["variables"]))
    return []


def rank_environment(invitation: Invitation, own: Mapping[str, str], path: Iterable[str]) -> dict[str, str]:
    """Spark adds the files of `addPyFile` to the task's `sys.path`, and the ranks must find them too."""
    merged = {"PYTHONUNBUFFERED": "1", **without_outer_job(own), **invitation.variables}
    if _choose_python(invitation) != sys.executable:  # Another Python has its own library.
        libraries = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
        path = [folder for folder in path if not folder.startswith(libraries)]
    folders = [invitation.variables.get("PYTHONPATH"), *path, own.get("PYTHONPATH")]
    merged["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    return {name: value for name, value in merged.items() if value is not None}


def _choose_python(invitation: Invitation) -> str:
    """The driver's, as in Horovod. Where that is not installed, the one that Spark has chosen."""
    if invitation.executable:
        return invitation.executable
    return invitation.drivers_python if os.access(invitation.drivers_python, os.X_OK) else sys.executable


def _call_driver(invitation: Invitation, index: int) -> socket.socket:
    try:
        link = call(invitation.driver, invitation.port, invitation.secret, DOOR_NAME, _hello(invitation, index))
    except OSError as error:
        raise ConnectionError(
            f"{socket.gethostname()} cannot reach the driver at {invitation.driver}, port {invitation.port}: {error}. "
            "Executors must be able to connect to any port of spark.driver.host."
        ) from None
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link


def _hello(invitation: Invitation, index: int) -> Message:
    context = TaskContext.get()
    gpus = context.resources().get("gpu") if context else None
    variables = {name: os.environ[name] for name in _OF_A_TASK if name in os.environ.keys() - invitation.variables}
    variables[GPUS_VARIABLE] = ",".join(gpus.addresses) if gpus else ""
    return {"index": index, "halay": VERSION, "host": _host(), "hostname": socket.gethostname(), "variables": variables}


def _host() -> str:
    """Equal for tasks whose ranks one of them may start. A container's limits are meant for its own tasks only."""
    namespaces = [os.stat(f"/proc/self/ns/{kind}").st_ino for kind in ("mnt", "pid")]
    return str([network_identity(), socket.gethostname(), os.geteuid(), namespaces, os.environ.get("CONTAINER_ID")])
