"""How a rank answers for itself, from the import of Halay until its process ends. Its two threads sleep until asked."""

import atexit
import contextlib
import faulthandler
import functools
import json
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Collection, Iterator
from typing import Protocol

from halay import _native
from halay._diagnosis import stacks
from halay._diagnosis.account import Account, OpenCall, State
from halay._diagnosis.pulse import ENDED, UNSEATED
from halay._diagnosis.sockets import Address, accept_all, listen
from halay._diagnosis.threads import start_unseen
from halay._linux import memfd_create

_REQUEST_SECONDS = 1.0
_BORROWED_SIGNAL = signal.SIGRTMAX - 9
_MAX_CALLS = 256
_MAX_WORDS = 32
_NAME_CHARACTERS = 200
_ACCOUNT_BYTES = 60 * 1024

_Identity = tuple[int, int]


class Subject(Protocol):
    """A session or a group. It is called from another thread."""

    def open_calls(self) -> list[OpenCall]: ...

    def seconds_waited(self) -> float: ...

    def calls_made(self) -> int: ...

    def abort_for_frozen(self, number: int) -> None: ...


class Presence:
    def __init__(self) -> None:
        self.address: Address | None = None
        self.meeting: OpenCall | None = None  # While this rank is in init(), or is adding a process set.
        self.meeting_numbers: Collection[int] = ()  # Whom it meets, unless that is everybody.
        self._host = ""
        # With the identity of each, since a script may close them all and get their numbers again.
        self._descriptors: dict[int, _Identity | None] = {}
        self._subjects: list[Subject] = []  # The session, and torch.distributed's groups.
        self._rank: int | None = None
        self._first_seated_at: float | None = None
        self._meeting_began = 0.0
        self._waited = 0.0  # In meetings, and in sessions that have ended.
        self._calls_made = 0  # In sessions that have ended.

    def appear(self, address: Address, host: str) -> None:
        """It does nothing if this process answers at an address, or if another has this one."""
        if self.address is not None and all(_identify(each) == known for each, known in self._descriptors.items()):
            return
        self._withdraw()
        with contextlib.suppress(OSError, RuntimeError), contextlib.ExitStack() as on_error:
            voice, pulse = (on_error.enter_context(listen(name)) for name in (address.voice, address.pulse))
            self._lend_stacks()
            _native.serve_pulse(pulse.fileno(), True)
            on_error.pop_all()
            self.address, self._host = address, host
            # Not as objects, which Python would close while the threads still use them.
            self._keep(pulse.detach())
            descriptor = self._keep(voice.detach())
            start_unseen(functools.partial(self._serve, descriptor, self._descriptors[descriptor]))

    @contextlib.contextmanager
    def attending(self, subject: Subject) -> Iterator[None]:
        self._subjects.append(subject)
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):  # A forked child has forgotten it.
                self._subjects.remove(subject)
            self._waited += subject.seconds_waited()
            self._calls_made += subject.calls_made()

    def seat(self, rank: int | None) -> None:
        """None is for a worker that waits to be dealt one."""
        self._rank = rank
        _native.set_pulse_rank(UNSEATED if rank is None else rank)
        if rank is not None and self._first_seated_at is None:
            self._first_seated_at = self._meeting_began = time.monotonic()
            self._waited = 0.0

    def seat_if_unseated(self, rank: int) -> None:
        if self._first_seated_at is None:
            self.seat(rank)

    @contextlib.contextmanager
    def meet(self, call: str, numbers: Collection[int] = ()) -> Iterator[None]:
        self.meeting, self.meeting_numbers, self._meeting_began = OpenCall(call), numbers, time.monotonic()
        try:
            yield
        finally:
            self.meeting = None
            self._waited += time.monotonic() - self._meeting_began

    def seconds_waited(self) -> float:
        """In every call so far, of the session and of torch's groups."""
        return self._waited + sum(subject.seconds_waited() for subject in list(self._subjects))

    def mark_meeting_overdue(self) -> None:
        if meeting := self.meeting:
            self.meeting = meeting._replace(overdue_for="other ranks")

    def forget(self) -> None:
        """In a forked child, which must not keep its parent's names alive."""
        self._withdraw()
        vars(self).update(vars(Presence()))

    def _keep(self, descriptor: int) -> int:
        self._descriptors[descriptor] = _identify(descriptor)
        return descriptor

    def _withdraw(self) -> None:
        self.address = None
        while self._descriptors:
            descriptor, identity = self._descriptors.popitem()
            if _identify(descriptor) == identity:
                os.close(descriptor)

    def _lend_stacks(self) -> None:
        """faulthandler's signal handler is the one public way to the stacks that needs no GIL."""
        file = self._keep(memfd_create("stacks"))
        faulthandler.unregister(_BORROWED_SIGNAL)  # A forked child has its parent's.
        _native.dump_stacks_with(faulthandler.register, _BORROWED_SIGNAL, file)

    def _serve(self, descriptor: int, identity: _Identity | None) -> None:
        poller = select.poll()
        poller.register(descriptor, select.POLLIN)
        while poller.poll() and _identify(descriptor) == identity:
            listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK, 0, descriptor)
            callers = accept_all(listener, at_most=1)  # Many may have come while the GIL was held.
            listener.detach()
            for caller in callers:
                with caller, contextlib.suppress(OSError, ValueError):
                    self._answer(caller)
            if not callers:  # Out of descriptors, or a stranger.
                time.sleep(0.05)

    def _answer(self, caller: socket.socket) -> None:
        caller.settimeout(_REQUEST_SECONDS)
        request = json.loads(caller.recv(1024))
        if "frozen" not in request:
            account = self._account()
            while len(packet := json.dumps(account).encode()) > _ACCOUNT_BYTES and account.calls:
                account = account._replace(calls=account.calls[: len(account.calls) // 2])
            caller.send(packet, socket.MSG_NOSIGNAL)
        else:
            for subject in list(self._subjects):
                subject.abort_for_frozen(request["frozen"])

    def _account(self) -> Account:
        if (address := self.address) is None:
            raise ConnectionError
        subjects, meeting, now = list(self._subjects), self.meeting, time.monotonic()
        calls = [*filter(None, [meeting]), *(call for subject in subjects for call in subject.open_calls())]
        known = sorted(calls, key=lambda call: not call.is_blocking)[:_MAX_CALLS]
        threads = stacks.read_threads(_dump_stacks())
        if known and known[0].is_blocking:
            state = State.WAITING
        elif stacks.has_script_ended(threads) or not threading.main_thread().is_alive():
            state = State.FINISHED
        else:
            state = State.STARTING if self._rank is None else State.RUNNING
        share = None
        if self._first_seated_at is not None and now > self._first_seated_at:
            waited = self._waited + sum(subject.seconds_waited() for subject in subjects)
            waited += max(0.0, now - self._meeting_began) if meeting else 0.0
            share = round(min(1.0, waited / (now - self._first_seated_at)), 3)
        note = "has called shutdown()" if state is State.RUNNING and not subjects else ""
        known = [call._replace(name=shorten(call.name)) for call in known]
        stack = stacks.locate(threads)
        command = [shorten(word) for word in sys.orig_argv[:_MAX_WORDS]]
        number, pid = address.number, os.getpid()
        made = self._calls_made + sum(subject.calls_made() for subject in subjects)
        return Account(number, self._host, state, pid, self._rank, known, share, stack, note, command, made)


def shorten(call: str) -> str:
    half = _NAME_CHARACTERS // 2
    return call if len(call) <= _NAME_CHARACTERS else f"{call[:half]}...{call[-half:]}"


def _identify(descriptor: int) -> _Identity | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _dump_stacks() -> bytes:
    """Unlike sys._current_frames(), this keeps no frame alive, and runs no finalizer under the interpreter's lock."""
    with open(memfd_create("stacks"), "r+b") as file:
        faulthandler.dump_traceback(file, all_threads=True)
        file.seek(0)
        return file.read()


presence = Presence()
os.register_at_fork(after_in_child=presence.forget)
atexit.register(_native.set_pulse_rank, ENDED)  # Soon there will be no stacks to tell by.
