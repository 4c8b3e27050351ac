"""Decides who drives a process set, and by which path.

A blocking call with nothing else outstanding goes the direct way: it posts a digest of its request, and runs
at once if every member posted the same. Everything else goes through `Rounds`.
"""

import itertools
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from halay._config import Patience
from halay._engine.execute import Agreed, Executor
from halay._engine.faults import StallError, StallWatch, describe_fault
from halay._engine.operation import Operation
from halay._engine.rounds import Rounds
from halay._errors import HorovodInternalError
from halay._plan.members import Members, describe_call
from halay._plan.posts import Announcement, Stance
from halay._request import Addresses, Kind, Label, Payloads, Request, Signature, pack_counts, unpack_counts
from halay._transport.interface import Cause, Fault, OnWait, Transport

_Result = TypeVar("_Result")

# Signals that land on another thread reach Python's handlers only between waits.
_TICK_SECONDS = 0.2
_BARRIER = Signature(Kind.BARRIER)
_JOIN = Signature(Kind.JOIN)


class Engine:
    def __init__(
        self,
        members: Members,
        me: int,
        connect: Callable[[OnWait], Transport],
        patience: Patience,
        on_lost_rank: Callable[[int], None],
    ) -> None:
        self.members = members
        self.me = me
        self._on_lost_rank = on_lost_rank
        self._transport = connect(self._check_for_stall)
        self._executor = Executor(self._transport, members, me)
        self._rounds = Rounds(self._transport, self._executor, members, me)
        self._stalls = StallWatch(patience, members, me)
        self._numbers = itertools.count(1)
        self._names_in_flight: dict[tuple[Kind, Label | None], Operation] = {}
        self._changed = threading.Condition()
        self._driving = threading.Lock()
        # The thread that holds `_driving`, and its call if that goes the direct way.
        self._driver: tuple[int, Signature | None, Label | None] | None = None
        self._progress: threading.Thread | None = None
        self._is_closed = False

    def allreduce(
        self, signature: Signature, name: str | None, sources: Addresses, targets: Addresses, owner: object
    ) -> None:
        """As `run`, but with the agreement and the reduction in one native call."""
        label = next(self._numbers) if name is None else self._check_name(signature, name)
        arguments = (signature.layouts, sources, targets, signature.digest, label)
        if not self._try_directly(signature, label, self._transport.allreduce, arguments):
            self._run_in_rounds(label, Request(signature, name, sources, targets, owner=owner))

    def run(self, request: Request, stance: Stance = Stance.WAITS) -> Payloads | None:
        """Block until the request is done. Returns the members' payloads, or None if it was withdrawn."""
        label = self._label(request)
        payloads = self._try_directly(request.signature, label, self._agree_and_run, (request, label))
        return payloads or self._run_in_rounds(label, request, stance)

    def barrier(self) -> None:
        self.run(Request(_BARRIER))

    def join(self) -> int:
        """Stand in for this member until all have joined. Returns the rank that came last."""
        payloads = self._run_in_rounds(None, Request(_JOIN, payload=pack_counts([time.time_ns()]))) or ()
        self._numbers = itertools.count(1)
        return max(zip(map(unpack_counts, payloads), self.members.ranks, strict=True))[1]

    def submit(self, request: Request) -> Operation:
        with self._changed:
            label = self._label(request)
            operation = self._enqueue(Announcement(label, request.signature, request.payload), request)
            if request.name is not None:
                self._names_in_flight[request.signature.kind, label] = operation
        return operation

    def refuse(self, kind: Kind, name: str | None, reason: str) -> None:
        """Take this member's turn in a call that it cannot make, so that the others raise and don't wait."""
        request = Request(Signature(kind), name)
        label = next(self._numbers) if name is None else name
        self._enqueue(Announcement(label, request.signature, refusal=reason), request)

    def poll(self, operation: Operation) -> bool:
        if not operation.is_done:
            return False
        key = (operation.announcement.signature.kind, operation.announcement.label)
        if self._names_in_flight.get(key) is operation:
            self._names_in_flight.pop(key, None)
        return True

    def wait(self, operation: Operation) -> Payloads | None:
        if not operation.is_done:
            self._refuse_reentry()
            try:
                self._serve(lambda: operation.is_done, _TICK_SECONDS)
            except BaseException as error:
                self._abort_for(error)
                raise
        self.poll(operation)
        if operation.error is not None:
            raise operation.error
        return operation.payloads

    def close(self, cause: Cause) -> None:
        """Fail what is outstanding, here and on the peers, and release the transport."""
        self._transport.abort(cause)
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        if self._progress is not None:
            self._progress.join()
        self._transport.close()

    def _label(self, request: Request) -> Label | None:
        if request.name is not None:
            return self._check_name(request.signature, request.name)
        return None if request.signature is _BARRIER else next(self._numbers)

    def _check_name(self, signature: Signature, name: str) -> str:
        if self._names_in_flight and (signature.kind, name) in self._names_in_flight:
            raise ValueError(
                f"{describe_call(signature.kind, name)}: a request with this name is still in flight. "
                "Call synchronize() on its handle first, or use another name."
            )
        return name

    def _try_directly(
        self, signature: Signature, label: Label | None, call: Callable[..., _Result], arguments: tuple[Any, ...]
    ) -> _Result | None:
        unfinished = self._rounds.unfinished
        # The lock is taken inside the `try`, so that even an interrupt at that instant ends the transport.
        is_driving = False
        try:
            is_driving = not unfinished and self._driving.acquire(False)
            if not is_driving or unfinished:
                return None
            self._driver = (threading.get_ident(), signature, label)
            result = call(*arguments)
            if self._names_in_flight:
                self._names_in_flight.clear()
            return result
        except Fault as fault:
            raise self._explain(fault)(describe_call(signature.kind, label)) from None
        except BaseException as error:
            self._abort_for(error)
            raise
        finally:
            if is_driving:
                self._driver = None
                self._driving.release()
                if unfinished:
                    with self._changed:
                        self._changed.notify_all()

    def _agree_and_run(self, request: Request, label: Label | None) -> Payloads | None:
        payloads = self._transport.agree(request.signature.digest, label or 0, request.payload)
        if payloads is not None:
            self._executor.run(Agreed(request.signature, payloads, request))
        return payloads

    def _run_in_rounds(self, label: Label | None, request: Request, stance: Stance = Stance.WAITS) -> Payloads | None:
        self._refuse_reentry()
        try:
            return self.wait(self._enqueue(Announcement(label, request.signature, request.payload, stance), request))
        finally:
            self._names_in_flight.clear()

    def _enqueue(self, announcement: Announcement, request: Request) -> Operation:
        operation = Operation(announcement, request)
        with self._changed:
            self._rounds.add(operation)
            if announcement.stance is Stance.CONTINUES:
                if self._progress is None:
                    self._progress = threading.Thread(target=self._make_progress, name="halay", daemon=True)
                    self._progress.start()
                self._changed.notify_all()
        return operation

    def _make_progress(self) -> None:
        self._serve(lambda: self._is_closed, None)
        # What is left fails at once, as the transport has ended. If another thread drives, it sees to that.
        self._serve(lambda: not self._rounds.unfinished or self._driving.locked(), _TICK_SECONDS)

    def _serve(self, is_finished: Callable[[], bool], timeout: float | None) -> None:
        """Drive rounds while anything is unfinished and nobody else does; otherwise sleep."""
        while True:
            with self._changed:
                if is_finished():
                    return
                if not self._rounds.unfinished or not self._driving.acquire(False):
                    self._changed.wait(timeout)
                    continue
            try:
                self._driver = (threading.get_ident(), None, None)
                self._take_turn()
            finally:
                with self._changed:
                    self._driver = None
                    self._driving.release()
                    self._changed.notify_all()

    def _take_turn(self) -> None:
        try:
            decided = self._rounds.take_turn()
            with self._changed:
                self._rounds.finish(decided)
        except Fault as fault:
            make_error = self._explain(fault)
            with self._changed:
                self._rounds.fail_all(make_error)
        except BaseException as error:
            self._abort_for(error)
            reason = str(error) if isinstance(error, StallError) else f"it was ended by {error!r}"
            with self._changed:
                self._rounds.fail_all(lambda call: HorovodInternalError(f"{call} did not finish: {reason}"))
            if threading.current_thread() is not self._progress:
                raise

    def _refuse_reentry(self) -> None:
        driver = self._driver
        if driver is not None and driver[0] == threading.get_ident():
            raise RuntimeError(
                "A collective was called from a signal handler or finalizer, while this thread was inside "
                "another. Set a flag there, and make the call from the training loop."
            )

    def _abort_for(self, error: BaseException) -> None:
        """This member has fallen out of step with the others, so none of them may go on."""
        self._transport.abort(Cause.FAILED if isinstance(error, Exception) else Cause.INTERRUPTED)

    def _explain(self, fault: Fault) -> Callable[[str], HorovodInternalError]:
        cause, culprit = fault.args
        if culprit != self.me:
            self._on_lost_rank(self.members.ranks[culprit])
        return lambda call: HorovodInternalError(describe_fault(call, Cause(cause), culprit, self.members, self.me))

    def _check_for_stall(self, waited: float) -> None:
        _, signature, label = self._driver or (0, None, None)
        late = self._transport.late_members
        try:
            if signature is not None:
                self._stalls.check(describe_call(signature.kind, label), waited, late)
                return
            # A joined rank waits for as long as the others have data, which is no stall.
            oldest = next((o for o in list(self._rounds.unfinished) if o.announcement.signature is not _JOIN), None)
            if oldest is not None:
                waited = time.monotonic() - oldest.began
                self._stalls.check(str(oldest), waited, lambda: late() or self._rounds.missing(oldest))
        except StallError:
            self._transport.abort(Cause.STALLED)
            raise
