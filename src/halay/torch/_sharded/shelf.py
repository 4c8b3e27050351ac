"""Lets any member fetch the others' shares without their scripts taking part, as in `if rank == 0: save(...)`.

A share changes only inside a step, which needs every member. So whoever is between two steps finds them all at rest.
A member that exits leaves its share with the first, its **heir**, which hands it out from then on.
"""

import atexit
import contextlib
import os
import queue
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator

from halay._api.objects import allgather_object
from halay._config import THREAD_NAME
from halay._control.door import ANSWER_SECONDS, Door, call
from halay._control.messages import Message, new_secret
from halay._errors import HorovodInternalError
from halay._runtime import current
from halay._runtime.process_sets import ProcessSet, engine_of
from halay._transport.interface import Cause

_HEIR = 0
# How long an heir that exits stays for members that are a little behind it.
_LINGER_SECONDS = 3.0
_TICK_SECONDS = 0.1
# Packing a large share takes a while. A death is noticed much sooner, through the session.
_SILENCE_SECONDS = 10 * ANSWER_SECONDS
_LENGTH_BYTES = 8
_DEPARTURES = (Cause.EXITED, Cause.SHUT_DOWN)

# A shelf outlives its optimizer, as another member's script may not have got that far.
_shelves: dict[str, "Shelf"] = {}


class Shelf:
    def __init__(self, pack: Callable[[], memoryview], owner: object, process_set: ProcessSet, name: str) -> None:
        """Every member makes it at the same point. It closes by itself some time after all have dropped `owner`."""
        engine = engine_of(process_set)
        self.pack, self._owner = pack, weakref.ref(owner)
        self._members, self._me = engine.members, engine.me
        # False once the optimizer has its whole state again.
        self.is_wanted = True
        self._inherited: dict[int, bytearray] = {}
        self._callers: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._process = os.getpid()
        session = current.require_session()
        ip = session.own_ip(self._members)
        with contextlib.ExitStack() as unless_opened:
            self._door = unless_opened.enter_context(Door(ip))
            is_dropped = {secret: shelf._owner() is None for secret, shelf in _shelves.items()}
            cards = allgather_object(((ip, self._door.port), new_secret(), is_dropped), name, process_set)
            self._addresses, self._secret = [address for address, _, _ in cards], cards[_HEIR][1]
            self._door.open(self._secret, f"share {self._me}", lambda: self._callers.put(True))
            unless_opened.pop_all()
        self._thread = threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True)
        self._thread.start()
        _shelves[self._secret] = self
        for secret in is_dropped:
            answers = [theirs[secret] for _, _, theirs in cards if secret in theirs]
            # If the whole job has answered, the members that are missing have left it.
            if all(answers) and (
                len(answers) == len(_shelves[secret]._members) or len(cards) == session.placement.size
            ):
                _shelves[secret].close()

    def fetch_others(self) -> Iterator[tuple[int, bytearray]]:
        size = len(self._members)
        for member in ((self._me + offset) % size for offset in range(1, size)):
            yield member, self._fetch(member)

    def close(self) -> None:
        if _shelves.pop(self._secret, None):
            self._door.stop()
            self._callers.put(False)
            self._thread.join(_LINGER_SECONDS)
            self._door.__exit__()

    def _fetch(self, member: int) -> bytearray:
        problems = []
        for holder in dict.fromkeys((member, _HEIR)):
            if member in self._inherited:
                break
            try:
                if holder != self._me:
                    with self._call(holder, {"wants": member}) as connection:
                        return _receive(connection)
            except OSError as error:
                problems.append(error)
        if member in self._inherited:
            return self._inherited[member]
        raise HorovodInternalError(
            f"The optimizer's state is sharded, and the share of {self._members.describe([member])} cannot be had "
            f"({problems[0]}). If that rank has ended, call optimizer.state_dict() earlier, or on "
            f"{self._members.describe([_HEIR])}. After join(), call broadcast_optimizer_state first. In an elastic "
            "job, keep the optimizer in the TorchState."
        )

    def _call(self, member: int, hello: Message) -> socket.socket:
        ip, port = self._addresses[member]
        return call(ip, port, self._secret, f"share {member}", hello, check=_check_session)

    def _serve(self) -> None:
        while self._callers.get():
            if visit := self._door.take(0):
                hello, connection = visit
                with connection, contextlib.suppress(OSError):  # The caller reports it.
                    self._answer(hello, connection)

    def _answer(self, hello: Message, connection: socket.socket) -> None:
        if "leaves" in hello:
            self._inherited[hello["leaves"]] = _receive(connection)
            _send(connection, b"")
        elif hello["wants"] == self._me:
            _send(connection, self.pack())
        elif hello["wants"] in self._inherited:
            _send(connection, self._inherited[hello["wants"]])

    def _bequeath(self) -> None:
        with contextlib.suppress(OSError), self._call(_HEIR, {"leaves": self._me}) as connection:
            _send(connection, self.pack())
            _receive(connection)

    def _is_awaiting_bequests(self) -> bool:
        return self._me == _HEIR and len(self._inherited) < len(self._members) - 1


def _check_session() -> None:
    fault = current.session and current.session.fault()
    if fault and fault[0] not in _DEPARTURES:
        raise ConnectionAbortedError(f"the job has failed at rank {fault[1]}")


def _move(connection: socket.socket, transfer: Callable[[memoryview], int], data: memoryview) -> None:
    connection.settimeout(_TICK_SECONDS)
    last = time.monotonic()
    while data:
        try:
            count = transfer(data)
        except TimeoutError:
            _check_session()
            if time.monotonic() - last > _SILENCE_SECONDS:
                raise
            continue
        if not count:
            raise ConnectionResetError("the connection was closed")
        data, last = data[count:], time.monotonic()


def _send(connection: socket.socket, data: bytes | bytearray | memoryview) -> None:
    for part in (len(data).to_bytes(_LENGTH_BYTES), data):
        _move(connection, lambda rest: connection.send(rest, socket.MSG_NOSIGNAL), memoryview(part))


def _receive(connection: socket.socket) -> bytearray:
    length = bytearray(_LENGTH_BYTES)
    _move(connection, connection.recv_into, memoryview(length))
    data = bytearray(int.from_bytes(length))
    _move(connection, connection.recv_into, memoryview(data))
    return data


@atexit.register
def _leave() -> None:
    if hasattr(sys, "last_value"):  # The script has raised, so the job is over.
        return
    shelves = [shelf for shelf in _shelves.values() if shelf._process == os.getpid()]
    wanted = [shelf for shelf in shelves if shelf.is_wanted]
    for shelf in wanted:
        if shelf._me != _HEIR:
            shelf._bequeath()
    deadline = time.monotonic() + _LINGER_SECONDS
    with contextlib.suppress(OSError):
        while any(shelf._is_awaiting_bequests() for shelf in wanted) and time.monotonic() < deadline:
            _check_session()
            time.sleep(0.005)
    for shelf in shelves:
        shelf.close()
