"""Starts sends and receives, and decides which thread moves them.

A thread that waits for one moves the messages itself, for a moment. Otherwise the courier's own thread does, which
starts with the first call. That one also takes in new links, and looks for lost peers and stalls.
"""

import contextlib
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from halay import _native
from halay._config import THREAD_NAME
from halay._engine.faults import cause_of, describe_ending, describe_fault
from halay._engine.messages import losses
from halay._engine.messages.callbacks import Callbacks
from halay._engine.messages.delivery import Delivery
from halay._engine.messages.mailroom import Mailroom
from halay._engine.messages.switch import Refusal, Switch
from halay._engine.stalls import StallWatch
from halay._engine.stopwatch import Stopwatch
from halay._engine.wheel import Bells
from halay._errors import HorovodInternalError
from halay._plan.members import Members
from halay._request import Memory, TensorSpec
from halay._transport import rehearsal
from halay._transport.interface import Cause, Transport

if TYPE_CHECKING:
    from halay._timing.recorder import Recorder

OnDone = Callable[[Delivery], None]

# As long as a wait in a collective keeps its core.
_SPIN_SECONDS = 0.002
# The courier's thread spins only for the rest of a body.
_THREAD_SPIN_SECONDS = 0.0001
# While other threads drive, it looks this often whether they still do. To wake it for each call would cost more.
_NAP_MILLISECONDS = 2
_TICK_SECONDS = 0.1
_CLOSE_SECONDS = 10


class Courier:
    """Any thread may make any call."""

    def __init__(
        self,
        members: Members,
        me: int,
        switch: Switch,
        transport: Transport,
        stalls: StallWatch,
        stopwatch: Stopwatch,
        report_loss: Callable[[int | None], None],
        find_recorder: "Callable[[], Recorder | None]",
    ) -> None:
        self._find_recorder = find_recorder
        self._members, self._me, self._switch, self._transport = members, me, switch, transport
        self._stalls, self._stopwatch, self._report_loss = stalls, stopwatch, report_loss
        self._room = Mailroom(members, me, switch.dial)
        self._changes = _native.address_of(self._room.changes)
        self._process = os.getpid()
        # A signal handler may call shutdown() while its thread holds this.
        self._lock = threading.RLock()
        self._holds_lock: Callable[[], bool] = self._lock._is_owned  # type: ignore[attr-defined]
        self._sleepers = Bells()
        self._spinners: set[int] = set()
        self._was_driven = False
        self._thread: threading.Thread | None = None
        self._is_asleep = False
        self._kick = -1
        self._callbacks = Callbacks(self._room.to_call_back, report_loss)
        self._fault: tuple[Cause, int] | None = None
        self._closed_for: Cause | None = None

    def send(
        self, member: int, tag: int, spec: TensorSpec, source: Memory, owner: object, on_done: OnDone | None = None
    ) -> Delivery:
        """`owner` keeps the memory alive. `on_done` is called once, from any thread, and may make further calls."""
        delivery = Delivery(True, self._members, member, tag, spec, source, owner, on_done)
        return self._post(delivery, spec, self._room.send)

    def receive(
        self,
        member: int | None,
        tag: int,
        spec: TensorSpec,
        target: Memory,
        owner: object,
        on_done: OnDone | None = None,
    ) -> Delivery:
        """From any member, if none is named."""
        delivery = Delivery(False, self._members, member, tag, spec, target, owner, on_done)
        return self._post(delivery, spec, self._room.receive)

    def wait(self, delivery: Delivery, seconds: float | None = None) -> None:
        """Raises its error, or TimeoutError if it is still pending after `seconds`."""
        if not delivery.is_done:
            self._check_caller()
            try:
                limit = math.inf if seconds is None else seconds
                if delivery.recorder is None:
                    self._stopwatch.time(delivery, self._attend, delivery, limit)
                else:
                    delivery.recorder.block(self._stopwatch.time, delivery, self._attend, delivery, limit)
            except BaseException as error:
                self._give_up(error)
                raise
            if not delivery.is_done:
                raise TimeoutError(f"{delivery} has not finished within {seconds:g} s.")
        if delivery.error is not None:
            self._report_loss(delivery.culprit)
            raise delivery.error

    @contextlib.contextmanager
    def blocked_in(self, send: Delivery) -> Iterator[None]:
        """For a thread that waits for a send, but not in `wait`. The peer may be blocked in one too."""
        if not send.is_done:
            self._check_caller()
            with self._lock:
                self._room.blocking[send] = {}
                self._wake_thread()
        try:
            yield
        finally:
            self._room.blocking.pop(send, None)

    def unfinished(self) -> list[Delivery]:
        return list(self._room.pending)

    def abort(self, cause: Cause, culprit: int) -> None:
        """Fail this member's calls, now and later. Nothing touches their memory afterwards."""
        with self._lock:
            self._end(cause, culprit)
            self._wake_thread()
        self._sleepers.ring()

    def close(self, cause: Cause) -> None:
        """As `abort`, but the peers' calls to this member fail too."""
        if os.getpid() != self._process:
            return
        is_inside = self._holds_lock() or self._thread is threading.current_thread()
        with self._lock:
            self._end(cause, self._me)
            if self._closed_for is None:
                self._closed_for = cause
                if self._thread is None:
                    self._switch.close(cause)
            self._wake_thread()
        self._sleepers.ring()
        if self._thread is not None and not is_inside:
            self._thread.join(_CLOSE_SECONDS)
            self._callbacks.run()
            self._callbacks.join(_CLOSE_SECONDS)

    def _post(self, delivery: Delivery, spec: TensorSpec, start: Callable[[Delivery], None]) -> Delivery:
        if isinstance(self._transport, rehearsal.Rehearsal):
            rehearsal.refuse(str(delivery))
        self._check_caller()
        if (recorder := self._find_recorder()) is not None:
            peer = None if delivery.member is None else self._members.ranks[delivery.member]
            recorder.begin_message(delivery, delivery.is_send, spec, peer, delivery.tag, delivery.on_done is not None)
            delivery.recorder = recorder
        try:
            with self._lock:
                self._room.pending[delivery] = None
                if self._thread is None and self._fault is None:
                    self._start_thread()
                if self._fault is not None:
                    self._end(*self._fault)
                else:
                    start(delivery)
                    if self._is_asleep:
                        self._wake_thread()
            self._announce()
        except BaseException as error:
            self._give_up(error)
            raise
        return delivery

    def _check_caller(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("This process was forked from a rank. Only the rank itself can send and receive.")
        if self._holds_lock():
            raise RuntimeError(
                "send or recv was called from a signal handler or finalizer, while this thread was inside "
                "another. Set a flag there, and make the call from the training loop."
            )

    def _attend(self, delivery: Delivery, seconds: float) -> None:
        room, thread, deadline = self._room, threading.get_ident(), time.monotonic() + seconds
        try:
            if delivery.is_send:
                room.blocking[delivery] = {}
            try:
                self._spinners.add(thread)
                while True:
                    with self._lock:
                        if self._fault is None:
                            room.pump()
                        pipes, seen = room.pipes, room.changes[0]
                    self._announce()
                    if delivery.is_done:
                        self._was_driven = True
                        return
                    left = deadline - time.monotonic()
                    if left <= 0 or not _native.spin_on(pipes, self._changes, seen, min(left, _SPIN_SECONDS)):
                        break
            finally:
                self._spinners.discard(thread)
            with self._sleepers.bell() as bell:
                with self._lock:
                    self._was_driven = False
                    self._wake_thread()
                # Signals that land on another thread reach Python's handlers only between waits.
                while not delivery.is_done and (left := deadline - time.monotonic()) > 0:
                    with contextlib.suppress(queue.Empty):
                        bell.get(timeout=min(left, _TICK_SECONDS))
        finally:
            room.blocking.pop(delivery, None)

    def _announce(self) -> None:
        """For the script's threads, of what they have finished."""
        if self._sleepers.bells:
            self._sleepers.ring()
        if self._room.to_call_back:
            self._callbacks.run()

    def _give_up(self, error: BaseException) -> None:
        """A body may be half moved, or its tensor about to be freed. So the set ends, as in a collective."""
        cause = cause_of(error)
        self._transport.abort(cause)
        with self._lock:
            self._end(cause, self._me, describe_ending(error))
        self.close(cause)

    def _end(self, cause: Cause, culprit: int, reason: str = "") -> None:
        self._fault = self._fault or (cause, culprit)
        for pipe in self._room.pipes:
            pipe.stop()
        for delivery in list(self._room.pending):
            text = describe_fault(str(delivery), *self._fault, self._members, self._me)
            if reason:
                text = reason if reason.startswith(f"{delivery}:") else f"{delivery} did not finish: {reason}"
            self._room.fail(delivery, HorovodInternalError(text), self._fault[1])

    def _start_thread(self) -> None:
        self._kick = kick = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._switch.open(lambda: os.eventfd_write(kick, 1), self._transport.fault)
        thread = threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True)
        thread.start()
        self._thread = thread

    def _wake_thread(self) -> None:
        self._is_asleep = False
        if self._kick >= 0:
            os.eventfd_write(self._kick, 1)

    # The rest runs on the courier's thread.

    def _serve(self) -> None:
        next_tick = 0.0
        while self._closed_for is None:
            try:
                if is_tick := time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + _TICK_SECONDS
                self._work(is_tick)
                self._hand_out()
                if is_tick:
                    self._check_for_stall()
                self._rest(next_tick)
            except Exception as error:
                self._give_up(error)
        with self._lock:
            kick, self._kick = self._kick, -1
            self._room.close(self._closed_for)
        self._switch.close(self._closed_for)
        os.close(kick)
        self._hand_out()
        self._callbacks.stop()

    def _work(self, is_tick: bool) -> None:
        room = self._room
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._kick)
        with self._lock:
            self._is_asleep = False
            if self._fault is not None:
                return
            for news in self._switch.news():
                if isinstance(news, Refusal):
                    room.note_refusal(*news)
                else:
                    room.attach(news)
            for link in [link for link in room.links if link.pipe.ending()]:
                room.detach(link)
            if room.pending and (room.gone or is_tick):
                room.pump(False)
                self._look_for_losses(is_tick)
            if self._fault is None and not self._spinners:
                room.pump()

    def _look_for_losses(self, is_tick: bool) -> None:
        room, fault = self._room, self._transport.fault()
        cut = [member for member, cause in room.gone.items() if cause is Cause.UNREACHABLE]
        if is_tick:
            cut += [link.member for link in room.links if not link.is_local and self._switch.is_cut(link.connection)]
        if fault and fault[0] not in losses.DEPARTURES:
            self._end(Cause(fault[0]), fault[1])
        elif cut:
            self._transport.abort(Cause.UNREACHABLE, cut[0])
            self._end(Cause.UNREACHABLE, cut[0])
        losses.fail_stranded(room, fault, self._members, self._me)

    def _hand_out(self) -> None:
        self._sleepers.ring()
        self._callbacks.run_elsewhere()

    def _check_for_stall(self) -> None:
        with self._lock:
            if (oldest := next(iter(self._room.pending), None)) is None:
                return
            awaited = self._room.awaited(oldest)
            tags = [] if oldest.is_send else self._room.unmatched.other_tags(oldest.member)
        waited = time.monotonic() - oldest.began
        self._stalls.check_delivery(str(oldest), oldest.is_send, waited, awaited, tags, lambda: oldest.is_done)

    def _rest(self, next_tick: float) -> None:
        room = self._room
        if self._fault is not None:
            _native.sleep_on((), [self._kick], -1 if self._closed_for is None else 0, False)
            return
        others = [self._kick, *self._switch.descriptors()]
        while self._spinners or self._was_driven:
            self._was_driven = False
            if _native.sleep_on(room.pipes, others, _NAP_MILLISECONDS, False) or time.monotonic() >= next_tick:
                return
            if (room.pending and not (self._spinners or self._was_driven)) or room.gone:
                return
        if room.under_way and _native.spin_on(room.pipes, self._changes, room.changes[0], _THREAD_SPIN_SECONDS):
            _native.sleep_on(room.pipes, others, 0, False)  # Only this sees a link end.
            return
        with self._lock:
            self._is_asleep = True
            pipes, is_needed = room.pipes, bool(room.pending)
        milliseconds = max(0, math.ceil((next_tick - time.monotonic()) * 1000)) if is_needed else -1
        _native.sleep_on(pipes, others, milliseconds, is_needed)
