"""Seats for the tasks of a Slurm step. Slurm offers them no channel, so they meet at a port on the step's first node.

They prove themselves with HALAY_SECRET, or else with a secret in the user's home folder, which all nodes see.
"""

import contextlib
import errno
import hashlib
import os
import re
import selectors
import socket
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from halay._config import Settings
from halay._control.discovery import CONNECT_SECONDS
from halay._control.door import ANSWER_SECONDS, Door, call
from halay._control.hub import Hub
from halay._control.messages import Message, StreamReader, frame, new_secret
from halay._control.patience import TICK_SECONDS, StartWatch
from halay._control.seating import Card, Seat
from halay._errors import HorovodInternalError
from halay._launch.node_list import expand_node_list

# Below the ports that Linux hands out by itself. A step tries a few, in case one is taken.
_PORTS, _TRIED_PORTS = range(20000, 30000), 4
_HINT = ". All tasks must see one home folder, or have the same HALAY_SECRET"


def read_secret(path: Path) -> str:
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as new, contextlib.suppress(FileExistsError):
                new.write(new_secret())
                new.flush()
                os.fsync(new.fileno())
                os.link(new.name, path)  # Of tasks that race, one wins, on NFS too.
        if secret := path.read_text().strip():
            return secret
        problem = "it is empty"
    except OSError as error:
        problem = str(error.strerror)
    raise OSError(
        f"Under srun, the tasks share a secret in {path}, but it cannot be used: {problem}. "
        "Set one before srun: export HALAY_SECRET=$(od -An -N16 -tx1 /dev/urandom)"
    )


def take_seat(settings: Settings, among: Sequence[int], card: Card, name: str) -> Seat:
    """`name` is this meeting's, and no other has it."""
    variables = settings.launcher_variables
    digest = hashlib.sha256(name.encode()).digest()
    ports = [_PORTS[int.from_bytes(digest[4 * n : 4 * n + 4]) % len(_PORTS)] for n in range(_TRIED_PORTS)]
    request = {"card": card._asdict(), "among": list(among)}
    nodes = expand_node_list(variables.get("SLURM_STEP_NODELIST", ""))
    if among:  # Slurm doesn't tell one task where another runs.
        is_chair = settings.placement.rank == among[0]
    else:
        is_chair, nodes = variables.get("SLURM_NODEID") == variables.get("SLURM_LOCALID") == "0", nodes[:1]
    answer = _chair(settings, ports, name, request) if is_chair else _attend(settings, nodes, ports, name, request)
    if "absent" in answer:
        raise HorovodInternalError(
            f"init(): rank {answer['absent']} {answer['how']} while rank {settings.placement.rank} waited for it"
        )
    return Seat.from_json(answer["seat"])


def _chair(settings: Settings, ports: Sequence[int], name: str, request: Message) -> Message:
    me, watch = settings.placement.rank, StartWatch(settings, "init()")
    answers: list[Message] = []
    seated: dict[int, socket.socket] = {}

    def send(rank: int, message: Message) -> None:
        if rank == me:
            answers.append(message)
            return
        with contextlib.suppress(OSError):
            seated[rank].sendall(frame(message, settings.secret), socket.MSG_NOSIGNAL)

    hub = Hub(settings.placement.size, send)
    hub.receive(me, request)
    with _bind(ports) as door, selectors.DefaultSelector() as selector, contextlib.ExitStack() as connections:
        door.open(settings.secret, name)
        while not answers:
            while caller := door.take(0):
                hello, connection = caller
                connections.enter_context(connection).settimeout(ANSWER_SECONDS)
                selector.register(connection, selectors.EVENT_READ, (connection, hello["rank"], StreamReader()))
            for key, _ in selector.select(0.01):
                connection, rank, reader = key.data
                try:
                    if seated.get(rank) is connection:
                        raise ConnectionResetError  # It has nothing more to say, so this is its hang-up.
                    if message := reader.read(connection, settings.secret):
                        seated[rank] = connection
                        hub.receive(rank, message)
                except (OSError, ValueError):
                    selector.unregister(connection)
                    if seated.get(rank) is connection:
                        hub.rank_exited(rank, "died or gave up waiting")
            if not answers and watch.is_due():
                hub.receive(me, {"who": True})
                watch.complain(answers.pop()["missing"], _HINT)
    return answers[0]


def _bind(ports: Sequence[int]) -> Door:
    for port in ports:
        try:
            return Door(port=port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError(f"The ports at which this step's tasks meet, {ports}, are all in use. Run the step again.")


def _attend(settings: Settings, nodes: Sequence[str], ports: Sequence[int], name: str, request: Message) -> Message:
    watch = StartWatch(settings, "init()")
    chair = f"the first task (on {nodes[0]})" if len(nodes) == 1 else "the first of the listed ranks"
    addresses, began = [_address_of(node) for node in nodes], time.monotonic()
    while not (connection := _find_chair(settings, addresses, ports, name)):
        if watch.is_due():
            watch.complain(chair, f"{_HINT}, and reach that node on one of the ports {ports}")
        time.sleep(min(0.01 + (time.monotonic() - began) / 10, 1))
    reader = StreamReader()
    with connection:
        try:
            connection.sendall(frame(request, settings.secret), socket.MSG_NOSIGNAL)
            connection.settimeout(TICK_SECONDS)
            while True:
                with contextlib.suppress(TimeoutError):
                    if answer := reader.read(connection, settings.secret):
                        return answer
                if watch.is_due():
                    watch.complain(f"the ranks that {chair} names")
        except (OSError, ValueError) as error:
            raise HorovodInternalError(
                f"init(): {chair} died or gave up while rank {settings.placement.rank} waited for it"
            ) from error


def _find_chair(settings: Settings, addresses: Sequence[str], ports: Sequence[int], name: str) -> socket.socket | None:
    for port in ports:
        for address in addresses:
            with contextlib.suppress(OSError):
                return call(address, port, settings.secret, name, {"rank": settings.placement.rank}, CONNECT_SECONDS)
    return None


def _address_of(node: str) -> str:
    """A node's name in Slurm need not be one that resolves."""
    try:
        socket.getaddrinfo(node, None)
    except OSError:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True, timeout=30)
            if match := re.search(r"NodeAddr=(\S+)", shown.stdout):
                return match[1]
        raise OSError(f"The name of the node {node} does not resolve, and scontrol gives no address for it.") from None
    return node
