"""The threads of the general path. One that waits drives the rounds if nobody does, and else the progress thread."""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from halay._config import THREAD_NAME
from halay._engine.faults import cause_of, describe_ending, explain_fault
from halay._engine.operation import Operation
from halay._engine.rounds import Rounds
from halay._engine.wheel import Claim, Wheel
from halay._errors import HorovodInternalError
from halay._plan.members import Members
from halay._transport.interface import Fault, Transport

if TYPE_CHECKING:
    from halay._timing.recorder import Recorder

# Signals that land on another thread reach Python's handlers only between waits.
_TICK_SECONDS = 0.2
_CLOSE_SECONDS = 10


class Driver:
    def __init__(
        self,
        transport: Transport,
        rounds: Rounds,
        wheel: Wheel,
        members: Members,
        me: int,
        find_recorder: "Callable[[], Recorder | None]",
    ) -> None:
        self._transport = transport
        self._rounds = rounds
        self._wheel = wheel
        self._explain = functools.partial(explain_fault, members=members, me=me)
        self._find_recorder = find_recorder
        self._progress_threads: list[threading.Thread] = []
        # Once it is set, a progress thread ends when nothing is unfinished.
        self.is_closed = False

    def start(self, operation: Operation) -> None:
        """Leave an operation to the progress thread."""
        try:
            self._rounds.add(operation)
            if not self._progress_threads or self.is_closed:
                thread = threading.Thread(target=self._make_progress, name=THREAD_NAME, daemon=True)
                thread.start()
                self._progress_threads.append(thread)
            self._wheel.ring()
        except BaseException as error:
            self._transport.abort(cause_of(error))
            raise

    def serve(self, is_finished: Callable[[], bool], may_drive: Callable[[], bool] = lambda: True) -> None:
        """Drive rounds while anything is unfinished and nobody else does; otherwise sleep."""
        unfinished, holder = self._rounds.unfinished, self._wheel.holder
        claim: Claim = (threading.get_ident(), None, None)
        with self._wheel.bell() as bell:
            while not is_finished():
                try:
                    has_driven = bool(unfinished) and may_drive() and holder.setdefault(0, claim) is claim
                    # Another thread may have finished the work between the look and the claim.
                    if has_driven and unfinished and not is_finished():
                        self._drive()
                finally:
                    if holder and holder[0] is claim:
                        del holder[0]
                        self._wheel.ring()
                    self._rounds.call_back()  # Only now, as a callback may make the next call.
                if not has_driven:
                    with contextlib.suppress(queue.Empty):
                        bell.get(timeout=_TICK_SECONDS if unfinished else None)

    def join(self) -> None:
        """Once it is closed and the transport has ended."""
        for thread in self._progress_threads:
            if thread.is_alive() and thread is not threading.current_thread():  # A callback may close.
                thread.join(_CLOSE_SECONDS)

    def _make_progress(self) -> None:
        self.serve(lambda: self.is_closed and not self._rounds.unfinished, self._needs_progress)

    def _needs_progress(self) -> bool:
        overdue, unfinished = time.monotonic() - _TICK_SECONDS, list(self._rounds.unfinished)
        return self.is_closed or any(not each.is_deferred or each.began < overdue for each in unfinished)

    def _drive(self) -> None:
        try:
            self._rounds.run_one(self._find_recorder)
        except Fault as fault:
            self._rounds.fail_all(functools.partial(self._explain, fault), culprit=fault.args[1])
        except BaseException as error:
            self._transport.abort(cause_of(error))
            reason = describe_ending(error)
            self._rounds.fail_all(lambda call: HorovodInternalError(f"{call} did not finish: {reason}"))
            if threading.current_thread().name != THREAD_NAME:
                raise
