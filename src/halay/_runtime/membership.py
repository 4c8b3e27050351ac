"""A worker's place in an elastic job: its line to the launcher's roster, for as long as the process lives.

A worker has one number for life. Each *generation* of the job gives it a rank.
"""

import contextlib
import dataclasses
import queue
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from halay._config import THREAD_NAME, Placement, Settings
from halay._control.client import Line
from halay._control.messages import Message
from halay._control.patience import TICK_SECONDS
from halay._control.seating import Card, Seat
from halay._errors import HorovodInternalError

_membership: "Membership | None" = None


@dataclasses.dataclass
class Standing:
    """How far the job has come, as a worker knows it. A newcomer takes it from rank 0."""

    call: int = 0  # How many times the script has called an elastic function.
    progress: int = 0  # It grows only when training does.


class Return(NamedTuple):
    """What a worker brings to the next generation."""

    commit: int = -1
    standing: Standing = Standing()
    wants_to_leave: Callable[[], bool] = lambda: False
    write_checkpoint: Callable[[], None] = lambda: None
    trouble: str = ""  # The error that ended its last generation.
    is_stalled: bool = False
    unreachable: Sequence[int] = ()  # Ranks of the last generation.


class Membership:
    def __init__(self, settings: Settings) -> None:
        assert settings.worker is not None
        self.worker = settings.worker
        self.generation = 0
        self.workers: Sequence[int] = ()  # By rank.
        # A newcomer runs its script up to `elastic.run` on its own, while the others train.
        self.is_aside = False
        self.comeback = Return()
        self._is_first_call = True
        self._has_synced = self._is_end_watched = False
        self._changing = 0  # The last generation that the roster has asked to stop at a commit.
        self._over: tuple[int, int] = (0, 0)  # The last generation that has failed, and the worker behind that.
        self._aborts: list[Callable[[int | None], None]] = []
        self._lock = threading.Lock()
        self._answers: queue.SimpleQueue[Message | Exception] = queue.SimpleQueue()
        self._line = Line(settings, self.worker)
        threading.Thread(target=self._listen, name=THREAD_NAME, daemon=True).start()

    @property
    def has_come_late(self) -> bool:
        """Whether its peers may have trained, or counted on other ranks, before this worker's first sync."""
        return not self._has_synced and self.generation > 1

    def take_seat(self, make_card: Callable[[bool], Card]) -> Seat | Placement:
        """Wait for the next generation. A bare placement is the one to assume while standing aside.

        `make_card` is told whether the card needs a door. It raises SystemExit when the worker is to leave.
        """
        comeback = self.comeback
        self.comeback = comeback._replace(trouble="", is_stalled=False, unreachable=())
        with self._lock:
            self._aborts.clear()
        is_leaving = comeback.wants_to_leave()
        report = {
            **vars(comeback.standing),
            "commit": comeback.commit,
            "trouble": comeback.trouble,
            "is_stalled": comeback.is_stalled,
            "unreachable": [self.workers[rank] for rank in comeback.unreachable],
            "is_first_call": self._is_first_call,
        }
        self._is_first_call = False
        self._send({"card": make_card(False)._asdict(), "report": report, "leaving": is_leaving})
        while True:
            answer = self._next_answer()
            if answer.get("save"):
                comeback.write_checkpoint()
            if "retire" in answer:
                self._report_end_of_script()
                raise SystemExit(0)
            if "door" in answer:
                self._send({"door": make_card(True)._asdict()})
            elif "aside" in answer:
                self.is_aside = True
                return Placement(**answer["aside"])
            elif "seat" in answer:
                self.is_aside, self.generation, self.workers = False, answer["generation"], answer["workers"]
                return Seat.from_json(answer["seat"])
            elif not is_leaving and comeback.wants_to_leave():
                is_leaving = True
                self._send({"leaving": True})

    def as_worker(self, settings: Settings) -> Settings:
        """The rendezvous knows this process by its number, and not by its rank."""
        placement = dataclasses.replace(settings.placement, rank=self.worker)
        return dataclasses.replace(settings, placement=placement, generation=self.generation)

    def on_failure(self, abort: Callable[[int | None], None]) -> None:
        """Call `abort` with the lost rank, from any thread, once the roster has given this generation up."""
        with self._lock:
            self._aborts.append(abort)
        self._abort_if_over()

    def report_synced(self) -> None:
        self._has_synced = True
        self._send({"synced": True})

    def report_return(self, error: str, standing: Standing) -> None:
        """The elastic function has ended, with this error if any."""
        with contextlib.suppress(RuntimeError):  # The script's own outcome matters more.
            self._send({"returned": error, **vars(standing)})
        if error:
            self._report_end_of_script()

    def _report_end_of_script(self) -> None:
        """A script that is cut short may not stop its other threads, and Python would wait for them for ever."""

        def report() -> None:
            threading.main_thread().join()
            with contextlib.suppress(RuntimeError):
                self._send({"ended": True})

        if not self._is_end_watched:
            self._is_end_watched = True
            threading.Thread(target=report, name=THREAD_NAME, daemon=True).start()

    def _send(self, message: Message) -> None:
        try:
            self._line.send(message)
        except HorovodInternalError:
            raise self._no_line() from None

    def _no_line(self) -> RuntimeError:
        """Not a HorovodInternalError, which would be retried."""
        return RuntimeError(
            f"Worker {self.worker} has no line to its launcher. That has ended, or another process has called init() "
            "as this worker. Call it only in the process that the launcher started, not in its children."
        )

    def _next_answer(self) -> Message:
        try:
            answer = self._answers.get(timeout=TICK_SECONDS)
        except queue.Empty:
            return {}
        if isinstance(answer, Exception):
            self._answers.put(answer)
            raise answer
        return answer

    def _listen(self) -> None:
        try:
            while True:
                message = self._line.receive()
                if "over" in message:
                    self._over = (message["over"], message["absent"])
                    self._abort_if_over()
                elif "change" in message:
                    self._changing = message["change"]
                else:
                    self._answers.put(message)
        except HorovodInternalError:
            self._answers.put(self._no_line())

    def _abort_if_over(self) -> None:
        with self._lock:
            generation, worker = self._over
            while self._aborts and generation == self.generation:
                self._aborts.pop()(self.workers.index(worker) if worker in self.workers else None)


def enrol(settings: Settings) -> Membership | None:
    """None unless the job is elastic."""
    global _membership
    if _membership is None and settings.worker is not None:
        _membership = Membership(settings)
    return _membership


def of_this_process() -> Membership | None:
    return _membership


def is_change_pending() -> bool:
    return _membership is not None and _membership._changing == _membership.generation > 0
