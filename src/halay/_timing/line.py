"""A rank's connection to the scribe. Its thread sends the events, obeys rank 0, and keeps the clock in step."""

import collections
import contextlib
import json
import os
import queue
import select
import socket
import time
from collections.abc import Callable

from halay._diagnosis.threads import start_unseen
from halay._errors import notice
from halay._timing.recorder import Books
from halay._timing.talk import Frame, Plan, Word, take_frames
from halay._timing.trace import Identity, Trace
from halay._transport.forks import close_in_children

# A rank that is killed takes this much of its timeline with it.
_FLUSH_SECONDS = 0.02
_CLOCK_SECONDS = 1.0
_FIRST_CLOCK_READINGS = 16
# A call that has ended on rank 0 is about to end on the others.
_GRACE_SECONDS = 0.5
_ANSWER_SECONDS = 15.0
# The scribe's host may be cut off, and an elastic job is waiting to go on.
_CLOSE_SECONDS = 5.0


class Line:
    """Rank 0 decides what is written. The others start and stop at their own calls too, so that they miss nothing."""

    def __init__(
        self, connection: socket.socket, shift: float, identity: Identity, books: Books, on_change: Callable[[], None]
    ) -> None:
        """`shift` leads from the scribe's clock to the timeline's. `on_change` is called when `books.trace` has."""
        self.plan: Plan | None = None  # What is being written, as rank 0 has ordered it.
        self._connection, self._identity, self._books, self._on_change = connection, identity, books, on_change
        self._scribes_shift, self._offset = shift, 0.0
        self._buffer = bytearray()
        self._heard = 0  # The number of the last timeline that rank 0 has started.
        self._own, self._own_path = 0, ""  # The same for this rank's calls, and the path until it calls stop.
        self._traces: list[Trace] = []  # Those that have more to send, the oldest first.
        self._stop_to_confirm = 0
        self._outbox: collections.deque[Frame] = collections.deque()
        self._answers: queue.SimpleQueue[Frame] = queue.SimpleQueue()
        self._is_closing = False
        close_in_children(connection).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(_ANSWER_SECONDS)
        self._set_clock()
        connection.settimeout(None)
        self._bell, self._ringer = map(close_in_children, socket.socketpair())
        self._ringer.setblocking(False)
        self._has_ended = start_unseen(self._run)

    @property
    def shift(self) -> float:
        return self._scribes_shift + self._offset

    def begin_with(self, plan: Plan) -> None:
        """The scribe has had this one from its start."""
        self._own, self._own_path = 1, plan.path
        self._obey_start(1, plan)
        self._ring()

    def start(self, plan: Plan, is_chief: bool) -> None:
        if is_chief:
            if self.plan is None or self.plan.path != plan.path:
                self.stop(is_chief)
                self._order(Frame(Word.START, self._heard + 1, json.dumps(plan).encode()))
        elif plan.path != self._own_path:
            with self._books.lock:
                self._own, self._own_path = min(self._own, self._heard) + 1, plan.path
                if self._own > self._heard:
                    self._open(self._own, plan)
            self._ring()

    def stop(self, is_chief: bool) -> None:
        if not is_chief:
            self._own_path = ""
            self._wind_up(self._own)
            self._ring()
        elif self.plan is not None:
            self._order(Frame(Word.STOP, self._heard))

    def close(self) -> None:
        """It returns once this rank's events are written."""
        self._is_closing = True
        self._ring()
        if not self._has_ended.wait(_CLOSE_SECONDS):
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)
            self._has_ended.wait(1)
        if self._own and not self._heard:
            notice("start_timeline() has written nothing, as rank 0 has not called it.")

    def _order(self, order: Frame) -> None:
        while not self._answers.empty():  # To an order that was given up on.
            self._answers.get()
        self._outbox.append(order)
        self._ring()
        deadline = time.monotonic() + _ANSWER_SECONDS
        while not self._has_ended.is_set() and time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                if refusal := self._answers.get(timeout=0.1).body:
                    raise ValueError(refusal.decode())
                return
        notice("the process that writes the timeline does not answer, so the file may lack calls. The job goes on.")

    def _ring(self) -> None:
        with contextlib.suppress(OSError):
            self._ringer.send(b"!")

    def _run(self) -> None:
        try:
            self._serve()
        except OSError as error:
            if self.plan is not None:
                notice(f"this rank's timeline ends here, as its writer is lost: {error}. The job goes on.")
        finally:
            with self._books.lock:
                if self._books.trace in self._traces:
                    self._books.trace = None
                self._traces.clear()
                self._is_closing = True
                self._on_change()
            for each in (self._connection, self._bell, self._ringer):
                each.close()

    def _serve(self) -> None:
        poller, clock_due = select.poll(), time.monotonic() + _CLOCK_SECONDS
        for each in (self._connection, self._bell):
            poller.register(each, select.POLLIN)
        while not self._is_closing or self._traces:
            for descriptor, _ in poller.poll(1000 * (_FLUSH_SECONDS if self._traces else _CLOCK_SECONDS)):
                if descriptor == self._bell.fileno():
                    os.read(descriptor, 4096)
                else:
                    for frame in self._receive():
                        self._hear(frame)
            if self._is_closing:
                self._wind_up(max(self._own, self._heard))
            self._flush()
            while self._outbox:
                self._send(self._outbox.popleft())
            if time.monotonic() > clock_due:
                clock_due = time.monotonic() + _CLOCK_SECONDS
                self._ask_for_clock()
        self._send(Frame(Word.GOODBYE))
        while all(frame.word is not Word.GOODBYE for frame in self._receive()):
            pass

    def _hear(self, frame: Frame) -> None:
        if frame.word is Word.CLOCK:  # Clocks drift. The least correction that fits is made.
            least, most = _bounds(frame)
            self._offset = min(max(self._offset, least), most)
            for trace in list(self._traces):
                trace.shift = self.shift
        elif frame.word is Word.START:
            self._obey_start(frame.number, Plan(*json.loads(frame.body)))
            self._send(Frame(Word.DONE, frame.number, bytes([Word.START])))
        elif frame.word is Word.DONE:
            self._answers.put(frame)
        else:
            self._correct_numbers()
            self.plan = None
            self._wind_up(frame.number)
            self._stop_to_confirm = frame.number

    def _obey_start(self, number: int, plan: Plan) -> None:
        with self._books.lock:
            self._heard, self.plan = number, plan
            if not any(trace.number == number and trace.closes_at is None for trace in self._traces):
                self._open(number, plan)

    def _open(self, number: int, plan: Plan) -> None:
        if not self._is_closing:
            self._traces = [trace for trace in self._traces if trace.number < number]
            self._wind_up(number - 1)
            self._books.trace = Trace(number, self._identity, plan.marks_cycles, self.shift, time.monotonic())
            self._traces.append(self._books.trace)
            self._on_change()

    def _wind_up(self, number: int) -> None:
        with self._books.lock:
            for trace in self._traces:
                if trace.number <= number and trace.closes_at is None:
                    trace.closes_at = time.monotonic() + _GRACE_SECONDS

    def _correct_numbers(self) -> None:
        with self._books.lock:
            for trace in self._traces:
                if trace.number > self._heard and self.plan and trace.has_ended_a_call:
                    # The job has moved on, so rank 0 is not about to start the timeline that this rank expected.
                    trace.number = self._own = self._heard

    def _flush(self) -> None:
        for trace in list(self._traces):
            with self._books.lock:
                self._correct_numbers()
                is_wanted = trace.number <= self._heard
                now = time.monotonic()
                is_over = trace.closes_at is not None and (not trace.has_open_calls or now > trace.closes_at)
                lines = trace.take(now) if is_wanted else []
                if is_over and trace in self._traces:
                    self._traces.remove(trace)
                if is_over and self._books.trace is trace:
                    self._books.trace = None
                    self._on_change()
            if lines:
                self._send(Frame(Word.EVENTS, trace.number, "\n".join([*lines, ""]).encode(errors="replace")))
        if self._stop_to_confirm and all(trace.number > self._stop_to_confirm for trace in self._traces):
            self._send(Frame(Word.DONE, self._stop_to_confirm, bytes([Word.STOP])))
            self._stop_to_confirm = 0

    def _set_clock(self) -> None:
        readings = []
        for _ in range(_FIRST_CLOCK_READINGS):
            self._ask_for_clock()
            while not (frames := self._receive()):
                pass
            readings.append(_bounds(frames[0]))
        least, most = max(least for least, _ in readings), min(most for _, most in readings)
        # On the scribe's own host it is the same clock.
        self._offset = 0.0 if least <= 0 <= most else (least + most) / 2

    def _ask_for_clock(self) -> None:
        self._send(Frame(Word.CLOCK, 0, b"%r" % time.monotonic()))

    def _send(self, frame: Frame) -> None:
        self._connection.sendall(frame.pack(), socket.MSG_NOSIGNAL)

    def _receive(self) -> list[Frame]:
        if not (data := self._connection.recv(65536)):
            raise ConnectionResetError("it has hung up")
        self._buffer += data
        return take_frames(self._buffer)


def _bounds(answer: Frame) -> tuple[float, float]:
    """On how far the scribe's clock is ahead, since it was read between the question and now."""
    asked, theirs = map(float, answer.body.split())
    return theirs - time.monotonic(), theirs - asked
