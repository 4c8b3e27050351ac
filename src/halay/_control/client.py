"""A rank's side of the rendezvous."""

import contextlib
import errno
import os
import socket
import time
from collections.abc import Iterator, Sequence

from halay._config import Launcher, Settings
from halay._control.messages import MAX_BYTES, BadMessageError, Message, is_same_user, seal, unseal
from halay._control.patience import TICK_SECONDS, StartWatch
from halay._control.seating import Card, Seat
from halay._errors import HorovodInternalError
from halay._linux import memfd_create

_ANSWER_SECONDS = 5.0


@contextlib.contextmanager
def meet(settings: Settings, members: Sequence[int], purpose: str) -> Iterator[int]:
    """Yield the descriptor of the members' shared memory, which the caller then owns.

    Leaving the block waits until every member has left it, so all are attached before any goes on.
    """
    if len(members) == 1:
        yield memfd_create("halay")
        return
    with _Call(settings, purpose) as call:
        call.send({"meet": list(members), "rank": settings.placement.rank, "generation": settings.generation})
        _, (memory,) = call.wait_for("memory")
        try:
            os.set_inheritable(memory, False)
            call.wait_for("attach")
        except BaseException:
            os.close(memory)
            raise
        yield memory
        call.send({"ready": True})
        call.wait_for("go")


def meet_at_hub(settings: Settings, among: Sequence[int], card: Card) -> Seat:
    with _Call(settings, "init()") as call:
        call.send({"card": card._asdict(), "among": list(among), "rank": settings.placement.rank})
        return Seat.from_json(call.wait_for("seat")[0]["seat"])


def await_rendezvous(settings: Settings) -> None:
    """Where a rank holds it: wait until that one has called init()."""
    watch = StartWatch(settings, "init()")
    while True:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(TICK_SECONDS)
            if not connection.connect_ex(f"\0{settings.rendezvous}"):
                return
        if watch.is_due():
            watch.complain(f"the first rank on {settings.placement.hostname}")
        watch.pause(0.002, TICK_SECONDS)


def report_loss(settings: Settings, peer: int) -> None:
    """Tell the launcher that this rank fails because of `peer`, so that it blames the right one."""
    if settings.launcher is not Launcher.HALAY:
        return
    with contextlib.suppress(OSError, HorovodInternalError), _Call(settings, "a report") as call:
        call.send({"lost": peer, "rank": settings.placement.rank})
        call.receive()


class Line:
    """An elastic worker's lasting connection to the roster, by way of its agent."""

    def __init__(self, settings: Settings, worker: int) -> None:
        self._call = _Call(settings, "init()", tick=None)
        self.send({"line": True, "rank": worker})

    def send(self, message: Message) -> None:
        self._call.send(message)

    def receive(self) -> Message:
        return self._call.receive()[0]


class _Call(contextlib.AbstractContextManager["_Call"]):
    def __init__(self, settings: Settings, purpose: str, tick: float | None = TICK_SECONDS) -> None:
        self._settings = settings
        self._purpose = purpose
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(tick)
        if self._socket.connect_ex(f"\0{settings.rendezvous}") or not is_same_user(self._socket):
            self._socket.close()
            raise self._no_launcher()

    def __exit__(self, *exception: object) -> None:
        self._socket.close()

    def send(self, message: Message) -> None:
        if len(packet := seal(message, self._settings.secret)) > MAX_BYTES:
            raise ValueError(
                f"{self._purpose}: the list of ranks is too long for a control message of {MAX_BYTES >> 10} KiB. "
                "Launch only the ranks that the job needs, and call init() without comm."
            )
        try:
            self._socket.send(packet, socket.MSG_NOSIGNAL)
        except OSError as error:
            raise self._no_launcher() from error

    def receive(self) -> tuple[Message, list[int]]:
        """The next message and its descriptors. The message is empty if none came within a tick."""
        try:
            packet, descriptors, flags, _ = socket.recv_fds(self._socket, MAX_BYTES + 1, 1)
            message = unseal(packet, self._settings.secret)
        except TimeoutError:
            return {}, []
        except (ConnectionError, BadMessageError) as error:
            raise self._no_launcher() from error
        if flags & socket.MSG_CTRUNC:
            raise self._out_of_files("in this rank")
        if "file_limit" in message:
            raise self._out_of_files(f"where this host's ranks meet, with a limit of {message['file_limit']}")
        return message, descriptors

    def wait_for(self, answer: str) -> tuple[Message, list[int]]:
        watch = StartWatch(self._settings, self._purpose)
        asked_at = None
        while True:
            message, descriptors = self.receive()
            if answer in message:
                return message, descriptors
            self._raise_if_refused(message)
            if not watch.is_due():
                continue
            if asked_at is None:
                self.send({"who": True, "rank": self._settings.placement.rank})
                asked_at = time.monotonic()
            elif message or time.monotonic() - asked_at > _ANSWER_SECONDS:
                watch.complain(message.get("missing", "the launcher"))
                asked_at = None

    def _raise_if_refused(self, message: Message) -> None:
        placement = self._settings.placement
        if "absent" in message:
            report_loss(self._settings, message["absent"])
            where = f" ({placement.hostname})" if placement.size == placement.local_size else ""
            raise HorovodInternalError(
                f"{self._purpose}: rank {message['absent']}{where} {message['how']} "
                f"while rank {placement.rank} waited for it"
            )
        if "taken" in message:
            raise HorovodInternalError(
                f"{self._purpose}: another process is already waiting as rank {placement.rank}. "
                "Call init() only in the process that the launcher started, not in its children."
            )

    def _out_of_files(self, where: str) -> OSError:
        return OSError(errno.EMFILE, f"{self._purpose}: too many open files {where}. Raise `ulimit -n`.")

    def _no_launcher(self) -> HorovodInternalError:
        placement = self._settings.placement
        if self._settings.launcher is not Launcher.HALAY:
            return HorovodInternalError(
                f"{self._purpose}: the first rank on {placement.hostname} died or gave up while rank "
                f"{placement.rank} waited for it"
            )
        return HorovodInternalError(
            f"{self._purpose}: rank {placement.rank} cannot reach its launcher. The launcher "
            "has ended, or this process has another user, network namespace or HALAY_SECRET than it was given."
        )
