"""Seats for ranks that know only a secret and where the first of them runs. They meet at a port of that one's."""

import contextlib
import errno
import hashlib
import selectors
import socket
from collections.abc import Sequence

from halay._config import Settings
from halay._control.discovery import CONNECT_SECONDS
from halay._control.door import ANSWER_SECONDS, Door, call
from halay._control.hub import Hub
from halay._control.messages import Message, StreamReader, frame
from halay._control.patience import TICK_SECONDS, StartWatch
from halay._control.seating import Card, Seat
from halay._errors import HorovodInternalError

# Below the ports that Linux hands out by itself. A meeting tries a few, in case one is taken.
_PORTS, _TRIED_PORTS = range(20000, 30000), 4


def ports_of(name: str) -> list[int]:
    """`name` is one meeting's, and no other has it."""
    digest = hashlib.sha256(name.encode()).digest()
    return [_PORTS[int.from_bytes(digest[4 * n : 4 * n + 4]) % len(_PORTS)] for n in range(_TRIED_PORTS)]


def resolves(hostname: str) -> bool:
    try:
        return bool(socket.getaddrinfo(hostname, None))
    except OSError:
        return False


def chair(settings: Settings, among: Sequence[int], card: Card, name: str, hint: str = "") -> Seat:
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
    hub.receive(me, {"card": card._asdict(), "among": list(among)})
    with _bind(ports_of(name)) as door, selectors.DefaultSelector() as selector, contextlib.ExitStack() as connections:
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
                watch.complain(answers.pop()["missing"], hint)
    return _seat_in(answers[0], settings)


def _bind(ports: Sequence[int]) -> Door:
    for port in ports:
        try:
            return Door(port=port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError(f"The ports at which the ranks meet, {ports}, are all in use. Start the job again.")


def attend(
    settings: Settings,
    among: Sequence[int],
    card: Card,
    name: str,
    first: str,
    addresses: Sequence[str],
    hint: str = "",
) -> Seat:
    """The chair is at one of `addresses`, and messages call it `first`."""
    watch, ports = StartWatch(settings, "init()"), ports_of(name)
    request = {"card": card._asdict(), "among": list(among)}
    while not (connection := _find_chair(settings, addresses, ports, name)):
        if watch.is_due():
            watch.complain(first, f"{hint}. No firewall may block its ports {ports}")
        watch.pause(0.01, 1)
    reader = StreamReader()
    with connection:
        try:
            connection.sendall(frame(request, settings.secret), socket.MSG_NOSIGNAL)
            connection.settimeout(TICK_SECONDS)
            while True:
                with contextlib.suppress(TimeoutError):
                    if answer := reader.read(connection, settings.secret):
                        return _seat_in(answer, settings)
                if watch.is_due():
                    watch.complain(f"the ranks that {first} names")
        except (OSError, ValueError) as error:
            raise HorovodInternalError(
                f"init(): {first} died or gave up while rank {settings.placement.rank} waited for it"
            ) from error


def _find_chair(settings: Settings, addresses: Sequence[str], ports: Sequence[int], name: str) -> socket.socket | None:
    for port in ports:
        for address in addresses:
            with contextlib.suppress(OSError):
                return call(address, port, settings.secret, name, {"rank": settings.placement.rank}, CONNECT_SECONDS)
    return None


def _seat_in(answer: Message, settings: Settings) -> Seat:
    if "absent" in answer:
        raise HorovodInternalError(
            f"init(): rank {answer['absent']} {answer['how']} while rank {settings.placement.rank} waited for it"
        )
    return Seat.from_json(answer["seat"])
