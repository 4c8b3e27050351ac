"""What an engine tells of its calls. Each has two phases: it waits for the other ranks, and then its data moves."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from halay._request import Kind, Label, Payloads, Request, TensorSpec
from halay._timing import contents as describe
from halay._timing.contents import Contents
from halay._timing.tally import Tally
from halay._timing.trace import Trace

_Result = TypeVar("_Result")


@dataclass
class Books:
    """Where all the recorders of a process write."""

    # A signal handler may end the session while its thread holds this.
    lock: threading.RLock = field(default_factory=threading.RLock)
    tally: Tally | None = None
    trace: Trace | None = None
    # The CPU clock of the thread that made the last call with a callback, and what that showed then.
    caller: tuple[int, float] = (time.CLOCK_THREAD_CPUTIME_ID, 0.0)
    # Whether a call shows that the script is done setting up.
    ends_set_up: Callable[[Request], bool] = lambda request: request.signature.kind is not Kind.AGREEMENT


@dataclass(slots=True, eq=False)
class _Call:
    contents: Contents
    name: str | None
    began: float
    ends_set_up: bool
    trace: Trace | None
    lane: int
    waited_before: float  # By the whole rank.
    moved_at: float | None = None
    share: float = 1.0  # Of a transfer that carries several calls.


class Recorder:
    """A call is known by the object behind it, which must live until `end`. Any thread may call any method."""

    def __init__(self, books: Books, process_set: str) -> None:
        self._books = books
        self._process_set = json.dumps(process_set)
        self._calls: dict[int, _Call] = {}
        self._packed: dict[Label | None, tuple[Mapping[str, tuple[int, ...]], dict[Contents, Contents]]] = {}

    def name_parts(self, name: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Say which tensors are packed into the single one of the calls that have this name."""
        if name not in self._packed or self._packed[name][0] is not shapes:
            self._packed[name] = (shapes, {})

    def begin(self, request: Request, label: Label | None, has_callback: bool = False) -> None:
        contents = describe.of_request(request)
        if label in self._packed:
            shapes, known = self._packed[label]
            contents = known.get(contents) or known.setdefault(contents, describe.of_packed(contents, shapes))
        self._begin(request, contents, label, has_callback, self._books.ends_set_up(request))

    def begin_message(
        self, message: object, is_send: bool, spec: TensorSpec, peer: int | None, tag: int, has_callback: bool
    ) -> None:
        self._begin(message, describe.of_message(is_send, spec, peer, tag), None, has_callback, True)

    def mark_round(self) -> None:
        with self._books.lock:
            if trace := self._books.trace:
                trace.mark_cycle(time.monotonic())

    def block(self, wait: Callable[..., _Result], *arguments: Any) -> _Result:
        """The script's thread can do nothing else until `wait` returns."""
        if (tally := self._books.tally) is None or (thread := threading.get_ident()) in tally.blocked:
            return wait(*arguments)
        try:
            with self._books.lock:
                tally.advance(time.monotonic())
                tally.note_activity()
                tally.blocked.add(thread)
            return wait(*arguments)
        finally:
            with self._books.lock:
                tally.advance(time.monotonic())
                tally.blocked.discard(thread)

    def move(
        self, agreed: Sequence[tuple[object, Payloads, object]], run: Callable[..., None], *arguments: Any
    ) -> None:
        """`run` moves the data of these calls, each of which is a signature, the payloads and this rank's request."""
        lock, tally = self._books.lock, self._books.tally
        try:
            with lock:
                now = time.monotonic()
                calls = []
                for _, payloads, request in agreed:
                    if call := self._calls.get(id(request)):
                        call.contents = describe.travelling(call.contents, payloads)
                        calls.append(call)
                if tally:
                    tally.advance(now)
                    tally.movers.add(self)
                size = sum(call.contents.size for call in calls)
                for call in calls:
                    call.share = call.contents.size / size if size else 1 / len(calls)
                    self._note_move(call, now)
            run(*arguments)
        finally:
            if tally:
                with lock:
                    tally.advance(time.monotonic())
                    tally.movers.discard(self)

    def end(self, subject: object, error: BaseException | None = None, moved_for: float | None = None) -> None:
        """A message learns only at its end for how long it has moved."""
        with self._books.lock:
            if (call := self._calls.pop(id(subject), None)) is None:
                return
            now, tally = time.monotonic(), self._books.tally
            if tally:
                tally.advance(now)
                if call in tally.awaited:
                    tally.awaited.remove(call)
                    if not tally.awaited:
                        tally.settle(_used_since(*self._books.caller))
                if moved_for:
                    tally.recount_as_communicating(max(0.0, min(moved_for, tally.waiting - call.waited_before)))
            if moved_for is not None:
                self._note_move(call, max(call.began, now - moved_for))
            if tally and tally.started_at is not None:
                moved_at = now if call.moved_at is None else call.moved_at
                waiting = max(0.0, moved_at - max(call.began, tally.started_at))
                tally.add(call.contents, call.name, (now - moved_at) * call.share, waiting)
            if call.trace and call.lane:
                call.trace.end(call.lane, "" if error is None else str(error) or type(error).__name__, now)

    def _begin(
        self, subject: object, contents: Contents, label: Label | None, has_callback: bool, ends_set_up: bool
    ) -> None:
        with self._books.lock:
            now, tally, trace = time.monotonic(), self._books.tally, self._books.trace
            lane = trace.begin(contents, label, self._process_set, now) if trace else 0
            call = _Call(contents, label if isinstance(label, str) else None, now, ends_set_up, trace, lane, 0.0)
            self._calls[id(subject)] = call
            if tally:
                tally.advance(now)
                tally.note_activity()
                call.waited_before = tally.waiting
                if has_callback:
                    tally.awaited.add(call)
                    self._books.caller = (time.pthread_getcpuclockid(threading.get_ident()), time.thread_time())

    def _note_move(self, call: _Call, now: float) -> None:
        call.moved_at = now
        if (tally := self._books.tally) and call.ends_set_up:
            tally.start(now)
        if call.trace and call.lane:
            call.trace.move(call.lane, call.contents, now)


def _used_since(clock: int, before: float) -> float:
    with contextlib.suppress(OSError):  # The thread may have ended.
        return max(0.0, time.clock_gettime(clock) - before)
    return 0.0
