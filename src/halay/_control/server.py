"""The place where the ranks of one host meet. It runs in their agent, or in the first of them if there is none."""

import contextlib
import errno
import os
import resource
import selectors
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from halay._config import RENDEZVOUS_VARIABLE, SECRET_VARIABLE, THREAD_NAME
from halay._control.messages import MAX_BYTES, Message, is_same_user, new_secret, seal, unseal
from halay._errors import list_ranks
from halay._linux import memfd_create

_REMEMBERED_EXITS = 256
_REQUEST_SECONDS = 5.0


@dataclass
class _Meeting:
    """The members of one process set, as they collect its shared memory."""

    arrived: dict[int, socket.socket] = field(default_factory=dict)
    ready: set[int] = field(default_factory=set)

    def present(self, size: int) -> set[int]:
        return self.ready if len(self.arrived) == size else set(self.arrived)


class Rendezvous:
    """Hands each process set its shared memory, and lets it start once every member holds it.

    The socket listens from construction, so ranks may be started before `start()` makes the thread. In a job on
    several hosts it also passes messages between its ranks and the `Hub`, through `send_up` and `deliver`.
    """

    def __init__(
        self, secret: str | None = None, send_up: Callable[[int, Message], None] | None = None, name: str | None = None
    ) -> None:
        self._secret = secret or new_secret()
        self._send_up = send_up
        name = name or f"halay-{os.urandom(12).hex()}"
        self.environment = {RENDEZVOUS_VARIABLE: name, SECRET_VARIABLE: self._secret}
        # An abstract address leaves no file behind.
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(f"\0{name}")
        self._listener.listen(socket.SOMAXCONN)
        self._stop = os.eventfd(0, os.EFD_CLOEXEC)
        # Its place is kept for telling a caller that no descriptor is left.
        self._spare: int | None = os.dup(self._stop)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._selector.register(self._stop, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True)
        self._lock = threading.Lock()
        self._meetings: dict[tuple[int, ...], _Meeting] = {}
        self._seats: dict[socket.socket, tuple[tuple[int, ...], int]] = {}
        self._at_hub: dict[int, socket.socket] = {}
        # Only in an elastic job: each worker's line to the roster, and the roster's word on the last failed generation.
        self._lines: dict[int, socket.socket] = {}
        self._worker_on: dict[socket.socket, int] = {}
        self._over: Message = {"over": -1}
        self._exits: dict[int, str] = {}
        self._losses: dict[int, int] = {}

    def start(self) -> None:
        self._thread.start()

    def rank_exited(self, rank: int, how: str) -> None:
        """End every wait for `rank`. `how` completes "rank 1 ...", as in "exited with code 0"."""
        with self._lock:
            self._exits[rank] = how
            for members in [members for members in self._meetings if rank in members]:
                self._end(members, {"absent": rank, "how": how})

    def deliver(self, rank: int, message: Message) -> None:
        with self._lock:
            if "over" in message and message["over"] > self._over["over"]:
                self._over = message
                for members in list(self._meetings):
                    self._end(members, message)
            if rank in self._lines:
                self._send(self._lines[rank], message)
            elif rank in self._at_hub:
                self._send(self._at_hub[rank] if "missing" in message else self._at_hub.pop(rank), message)

    def hear_out(self, rank: int) -> None:
        """Pass on the last words of a worker that has exited."""
        with self._lock:
            while rank in self._lines and _has_message(self._lines[rank]):
                self._read(self._lines[rank])

    def forget(self, rank: int) -> None:
        """Workers come and go for days. Only the last few can be members of a meeting that is still to come."""
        with self._lock:
            self._losses.pop(rank, None)
            if len(self._exits) > _REMEMBERED_EXITS:
                del self._exits[next(iter(self._exits))]

    def rank_lost_by(self, rank: int) -> int | None:
        """The peer whose departure made a call on `rank` raise, if any: the cause behind its failure."""
        with self._lock:
            return self._losses.get(rank)

    def close(self) -> None:
        if self._thread.is_alive():
            os.eventfd_write(self._stop, 1)
            self._thread.join()
        for key in list(self._selector.get_map().values()):
            if isinstance(key.fileobj, socket.socket):
                key.fileobj.close()
        self._selector.close()
        os.close(self._stop)
        if self._spare is not None:
            os.close(self._spare)

    def _serve(self) -> None:
        while True:
            for key, _ in self._selector.select():
                if not isinstance(key.fileobj, socket.socket):
                    return
                if key.fileobj is self._listener:
                    self._accept()
                else:
                    with self._lock:
                        self._read(key.fileobj)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError as error:
            if error.errno != errno.EMFILE or not self._turn_away():
                time.sleep(0.05)
            return
        if is_same_user(connection):
            connection.setblocking(False)
            self._selector.register(connection, selectors.EVENT_READ)
        else:
            connection.close()

    def _turn_away(self) -> bool:
        """Left in the queue, a caller would wait for ever: those that hold the descriptors are waiting for it."""
        if self._spare is not None:
            os.close(self._spare)
            self._spare = None
        try:
            connection, _ = self._listener.accept()
        except OSError:  # Another thread has taken the place for now.
            return False
        if is_same_user(connection):
            with contextlib.suppress(OSError):
                connection.settimeout(_REQUEST_SECONDS)
                connection.recv(1)  # Hanging up on an unread request would lose the answer.
                self._send(connection, _out_of_files())
        self._spare = os.dup2(self._stop, connection.detach(), inheritable=False)
        return True

    def _read(self, connection: socket.socket) -> None:
        try:
            self._handle(connection, unseal(connection.recv(MAX_BYTES + 1), self._secret))
        except BlockingIOError:  # `hear_out` has read it.
            pass
        except (OSError, ValueError, KeyError, TypeError):  # A hang-up, or not one of our ranks.
            if connection in self._worker_on:
                del self._lines[self._worker_on.pop(connection)]
            if connection in self._seats:
                members, rank = self._seats[connection]
                self._end(members, {"absent": rank, "how": "died or gave up waiting"})
            for rank in [rank for rank, waiter in self._at_hub.items() if waiter is connection]:
                del self._at_hub[rank]
                self._pass_up({"rank": rank, "left": True})
            self._selector.unregister(connection)
            connection.close()

    def _handle(self, connection: socket.socket, message: Message) -> None:
        if connection in self._worker_on:
            self._pass_up(message | {"rank": self._worker_on[connection]})
        elif "line" in message:
            if self._lines.setdefault(message["rank"], connection) is not connection:
                raise ValueError("a child of the worker has called init()")
            self._worker_on[connection] = message["rank"]
        elif "meet" in message and (connection in self._seats or message["rank"] not in message["meet"]):
            raise ValueError("a caller has one seat, among the members")
        elif "meet" in message and message.get("generation", 0) <= self._over["over"]:
            self._send(connection, self._over)
        elif "meet" in message:
            self._seat(connection, tuple(message["meet"]), message["rank"])
        elif "card" in message and message["rank"] in self._at_hub:
            self._send(connection, {"taken": True})
        elif "card" in message:
            self._at_hub[message["rank"]] = connection
            self._pass_up(message)
        elif "who" in message and self._at_hub.get(message["rank"]) is connection:
            self._pass_up(message)
        elif "lost" in message:
            self._losses.setdefault(message["rank"], message["lost"])
            self._send(connection, {"noted": True})
        elif connection in self._seats:  # Otherwise the meeting has just ended, and the answer is on its way.
            members, rank = self._seats[connection]
            meeting = self._meetings[members]
            if "ready" not in message:
                self._send(connection, {"missing": list_ranks(sorted(set(members) - meeting.present(len(members))))})
                return
            meeting.ready.add(rank)
            if len(meeting.ready) == len(members):
                for member in members:
                    self._losses.pop(member, None)
                self._end(members, {"go": True})

    def _seat(self, connection: socket.socket, members: tuple[int, ...], rank: int) -> None:
        for gone, how in self._exits.items():
            if gone in members:
                self._send(connection, {"absent": gone, "how": how})
                return
        meeting = self._meetings.setdefault(members, _Meeting())
        if rank in meeting.arrived:
            self._send(connection, {"taken": True})
            return
        meeting.arrived[rank] = connection
        self._seats[connection] = (members, rank)
        if len(meeting.arrived) == len(members):
            try:
                self._hand_out_memory(list(meeting.arrived.values()))
            except OSError:
                self._end(members, _out_of_files())

    def _hand_out_memory(self, connections: list[socket.socket]) -> None:
        memory = memfd_create("halay")
        try:
            for connection in connections:
                # Descriptors that are on their way count against the limit too, and that error must get out.
                with contextlib.suppress(ConnectionError):
                    socket.send_fds(connection, [seal({"memory": True}, self._secret)], [memory])
        finally:
            # If this process is a member too, closing the descriptor any later would drop its sign of life.
            os.close(memory)
        for connection in connections:
            self._send(connection, {"attach": True})

    def _pass_up(self, message: Message) -> None:
        if self._send_up is not None:
            self._send_up(message["rank"], message)

    def _end(self, members: tuple[int, ...], outcome: Message) -> None:
        meeting = self._meetings.pop(members)
        for connection in meeting.arrived.values():
            del self._seats[connection]
            self._send(connection, outcome)

    def _send(self, connection: socket.socket, message: Message) -> None:
        with contextlib.suppress(OSError):  # The hang-up is seen by the next read.
            connection.send(seal(message, self._secret), socket.MSG_NOSIGNAL)


def _out_of_files() -> Message:
    return {"file_limit": resource.getrlimit(resource.RLIMIT_NOFILE)[0]}


def _has_message(connection: socket.socket) -> bool:
    """A hang-up is left to the serving thread, which may be about to look at this connection."""
    try:
        return bool(connection.recv(1, socket.MSG_PEEK))
    except OSError:
        return False
