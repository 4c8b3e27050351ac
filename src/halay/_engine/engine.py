"""Labels the calls of one process set, and chooses their path.

A blocking call with nothing else outstanding takes the direct path: it posts a digest of its request, and runs
at once if every member posted the same. Everything else takes the general path, through `Driver` and `Rounds`.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from halay._config import THREAD_NAME, Patience
from halay._diagnosis.account import OpenCall
from halay._engine.controls import Controls
from halay._engine.devices import Devices
from halay._engine.driver import Driver
from halay._engine.execute import Agreed, Executor
from halay._engine.faults import StallError, cause_of, explain_fault
from halay._engine.launch_order import Turns, launch_order
from halay._engine.messages.courier import Courier
from halay._engine.messages.switch import Switch
from halay._engine.operation import Operation
from halay._engine.rounds import Rounds
from halay._engine.stalls import StallWatch
from halay._engine.stopwatch import Stopwatch
from halay._engine.wheel import Claim, Wheel
from halay._native import Channel
from halay._plan.members import Members, describe_call
from halay._plan.posts import Announcement, Stance
from halay._request import Addresses, Kind, Label, Payloads, Request, Signature, pack_counts, unpack_counts
from halay._transport.interface import Cause, Fault, Transport

if TYPE_CHECKING:
    from halay._timing.recorder import Recorder

_Result = TypeVar("_Result")

_BARRIER = Signature(Kind.BARRIER)
_JOIN = Signature(Kind.JOIN)


class Engine:
    def __init__(
        self,
        members: Members,
        me: int,
        transport: Transport,
        patience: Patience,
        on_lost_rank: Callable[[int], None],
        device_backends: Mapping[str, str],
        address: str,
        switch: Switch,
    ) -> None:
        """`address` is where the other members reach this host, for a device's back end that cannot find it."""
        self.members = members
        self.me = me
        # How many calls of `join` have returned.
        self.joins = 0
        self._calls = 0
        # None unless the timeline or --profile is on. Any thread may change it.
        self.recorder: Recorder | None = None
        self.address = address
        self._on_lost_rank = on_lost_rank
        self._transport = transport
        self.fault = transport.fault
        self._wheel = wheel = Wheel()
        self._devices = Devices(transport, members, me, device_backends, address, lambda: bool(wheel.holder))
        self._executor = Executor(transport, self._devices, members, me)
        self._rounds = rounds = Rounds(transport, self._executor, members, me)
        self._driver = Driver(transport, rounds, wheel, members, me, self._find_recorder)
        self.stalls = StallWatch(patience, members, me)
        self.stopwatch = Stopwatch(transport)
        self.courier = Courier(
            members, me, switch, transport, self.stalls, self.stopwatch, self._report_loss, self._find_recorder
        )
        self._turns = Turns(transport, self.stalls, members.ranks)
        self._names_in_flight: dict[tuple[Kind, Label | None], Operation] = {}
        self.controls = Controls(
            transport, wheel.holder, rounds.unfinished, self._names_in_flight, {}, rounds, wheel.ring
        )

    @property
    def calls(self) -> int:
        """Of any kind, for `halay status`."""
        return self._calls + (self._transport.shortcuts() if isinstance(self._transport, Channel) else 0)

    def allreduce(
        self, signature: Signature, name: str | None, sources: Addresses, targets: Addresses, owner: object
    ) -> None:
        """As `run`, but with the agreement and the reduction in one native call. For host memory only."""
        if self.recorder is not None:  # Only the two steps tell waiting from moving.
            self.run(Request(signature, name, sources, targets, owner=owner))
            return
        label = next(self._rounds.numbers) if name is None else self._check_name(signature, name)
        arguments = (signature.layouts, sources, targets, signature.digest, label)
        self._calls += 1
        if not self._try_directly(signature, label, self._transport.allreduce, arguments):
            self._run_in_rounds(label, Request(signature, name, sources, targets, owner=owner))

    def run(self, request: Request, yields: bool = False) -> Payloads | None:
        """Block until the request is done. Returns the members' payloads, or None if it yielded."""
        label = self._label(request)
        if (recorder := self.recorder) is not None:
            return _record(recorder, self._run, label, request, yields)
        return self._run(label, request, yields)

    def carry_on(self, request: Request, label: Label, payloads: Payloads | None) -> None:
        """Finish a call that began on the shortcut. With `payloads` it is agreed, and this thread has the wheel."""
        if payloads is None:
            self._run_in_rounds(label, request)
        else:
            self._executor.run(Agreed(request.signature, payloads, request))

    def give_up(self, error: BaseException, signature: Signature, label: Label | None) -> NoReturn:
        """After an error on the direct path."""
        if isinstance(error, Fault):
            self._report_loss(error.args[1])
            raise explain_fault(error, describe_call(signature, label), self.members, self.me) from None
        self._transport.abort(cause_of(error))
        raise error

    def barrier(self) -> None:
        self.run(Request(_BARRIER))

    def join(self, device: int = -1) -> int:
        """Stand in for this member until all have joined. Returns the rank that came last."""
        self._devices.joined_on = device
        self._refuse_reentry()
        with self._aborting():  # What it launches for the others must come after its own calls.
            launch_order.leave(self._turns.take(_JOIN, None))
        request = Request(_JOIN, payload=pack_counts([time.time_ns()]))
        if (recorder := self.recorder) is not None:
            payloads = _record(recorder, self._run_in_rounds, None, request, False) or ()
        else:
            payloads = self._run_in_rounds(None, request) or ()
        self.joins += 1
        return max(zip(map(unpack_counts, payloads), self.members.ranks, strict=True))[1]

    def submit(
        self,
        request: Request,
        on_done: Callable[[Operation], None] | None = None,
        is_watched: bool = True,
        is_deferred: bool = False,
    ) -> Operation:
        """Unless it `is_watched`, the request may stay unmatched for any time without being a stall.

        The progress thread leaves one that `is_deferred` to its caller for a moment.
        """
        label = self._label(request)
        if request.signature.devices:
            with self._aborting():
                self._devices.hand_over(request)
        operation = Operation(Announcement(label, request.signature, request.payload), request, on_done)
        operation.is_watched, operation.is_deferred = is_watched, is_deferred
        if (recorder := self.recorder) is not None:
            recorder.begin(request, label, has_callback=on_done is not None and not is_deferred)
            operation.recorder = recorder
        if request.name is not None:
            self._names_in_flight[request.signature.kind, label] = operation
        if request.handover is None:
            self._driver.start(operation)
        else:
            start = functools.partial(self._driver.start, operation)
            operation.turn = self._turns.make(request.signature, label, start)
            with self._aborting():
                launch_order.enter(operation.turn)
        return operation

    def refuse(self, kind: Kind, name: str | None, reason: str, call: str = "") -> None:
        """Take this member's turn in a call that it cannot make, so that the others raise and don't wait."""
        request = Request(Signature(kind, call=call), name)
        label = next(self._rounds.numbers) if name is None else name
        self._driver.start(Operation(Announcement(label, request.signature, refusal=reason), request))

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
            with self._aborting():
                if (recorder := self.recorder) is not None:
                    recorder.block(self._await, operation)
                else:
                    self._await(operation)
        self.poll(operation)
        if operation.error is not None:
            self._report_loss(operation.culprit)
            raise operation.error
        if operation.handover is not None:
            operation.handover.take_back()
        return operation.payloads

    def unfinished(self) -> list[Operation]:
        return list(self._rounds.unfinished)

    def open_calls(self, process_set: str) -> list[OpenCall]:
        """For any thread. `process_set` is how the calls should name this one."""
        awaited = self.stopwatch.awaited()
        calls = [(str(each), each in awaited) for each in [*self.unfinished(), *self.courier.unfinished()]]
        _, signature, label = self._wheel.holder.get(0, (0, None, None))
        if signature is not None:
            calls.insert(0, (describe_call(signature, label), True))
        return [OpenCall(name, process_set, is_blocking, self.stalls.overdue_for(name)) for name, is_blocking in calls]

    def check_for_stall(self, waited: float) -> None:
        """The transport's `OnWait`."""
        _, signature, label = self._wheel.holder[0]
        late = self._transport.late_members
        try:
            if signature is not None:
                self.stalls.check(describe_call(signature, label), waited, late)
                return
            # A joined rank waits for as long as the others have data, which is no stall.
            watched = (o for o in list(self._rounds.unfinished) if o.is_watched)
            oldest = next((o for o in watched if o.announcement.signature is not _JOIN), None)
            if oldest is not None:
                waited = time.monotonic() - oldest.began
                self.stalls.check(str(oldest), waited, lambda: late() or self._rounds.missing(oldest))
        except StallError:
            self._transport.abort(Cause.STALLED)
            raise

    def close(self, cause: Cause) -> None:
        """Fail what is outstanding, here and on the peers, and release the transport."""
        self._driver.is_closed = True
        self._transport.abort(cause)
        self._wheel.ring()
        self.courier.close(cause)
        # In a signal handler this thread may be the driver, for whom the progress thread would wait.
        if not self._wheel.is_held_by_this_thread():
            self._driver.join()
            self._devices.wait_until_ended()
        self._transport.close()
        self.controls.recipes.clear()

    def _find_recorder(self) -> "Recorder | None":
        return self.recorder

    def _run(self, label: Label | None, request: Request, yields: bool) -> Payloads | None:
        if request.signature.devices:
            return self._run_on_device(label, request, yields)
        payloads = self._try_directly(request.signature, label, self._agree_and_run, (request, label))
        return payloads or self._run_in_rounds(label, request, yields)

    def _await(self, operation: Operation) -> None:
        if (turn := operation.turn) is not None:
            self.stopwatch.time(operation, self._turns.wait_for, turn)
        self.stopwatch.time(operation, self._driver.serve, lambda: operation.is_done)

    def _label(self, request: Request) -> Label | None:
        self._calls += 1
        if request.name is not None:
            return self._check_name(request.signature, request.name)
        return None if request.signature is _BARRIER else next(self._rounds.numbers)

    def _check_name(self, signature: Signature, name: str) -> str:
        if self._names_in_flight and (signature.kind, name) in self._names_in_flight:
            raise ValueError(
                f"{describe_call(signature, name)}: a request with this name is still in flight. "
                "Call synchronize() on its handle first, or use another name."
            )
        return name

    def _try_directly(
        self, signature: Signature, label: Label | None, call: Callable[..., _Result], arguments: tuple[Any, ...]
    ) -> _Result | None:
        unfinished, holder = self._rounds.unfinished, self._wheel.holder
        claim: Claim = (threading.get_ident(), signature, label)
        try:
            if unfinished or holder.setdefault(0, claim) is not claim or unfinished:
                return None
            stopwatch = self.stopwatch
            result = stopwatch.time(None, call, *arguments) if stopwatch.times_direct_calls else call(*arguments)
            if self._names_in_flight:
                self._names_in_flight.clear()
            return result
        except BaseException as error:
            self.give_up(error, signature, label)
        finally:
            if holder and holder[0] is claim:
                del holder[0]
                if unfinished:
                    self._wheel.ring()

    def _agree_and_run(self, request: Request, label: Label | None) -> Payloads | None:
        payloads = self._transport.agree(request.signature.digest, 0 if label is None else label, request.payload)
        if payloads is not None:
            agreed = Agreed(request.signature, payloads, request)
            if (recorder := self.recorder) is not None:
                recorder.mark_round()
                recorder.move([agreed], self._executor.run, agreed)
            else:
                self._executor.run(agreed)
        return payloads

    def _run_on_device(self, label: Label | None, request: Request, yields: bool) -> Payloads | None:
        self._refuse_reentry()
        with self._aborting():
            self._devices.hand_over(request)
            turn = self._turns.take(request.signature, label)
        try:
            payloads = self._try_directly(request.signature, label, self._agree_and_run, (request, label))
            if not payloads:
                return self._run_in_rounds(label, request, yields)
        finally:
            launch_order.leave(turn)
        assert request.handover is not None
        request.handover.take_back()
        return payloads

    def _run_in_rounds(self, label: Label | None, request: Request, yields: bool = False) -> Payloads | None:
        self._refuse_reentry()
        is_alone = _is_only_thread() and not launch_order.holds_any()
        stance = Stance.YIELDS if yields else Stance.WAITS_ALONE if is_alone else Stance.WAITS
        operation = Operation(Announcement(label, request.signature, request.payload, stance), request)
        with self._aborting():
            self._rounds.add(operation)
            self.stopwatch.time(operation, self._driver.serve, lambda: operation.is_done)
        self._names_in_flight.clear()
        return self.wait(operation)

    def _refuse_reentry(self) -> None:
        if self._wheel.is_held_by_this_thread():
            raise RuntimeError(
                "A collective was called from a signal handler or finalizer, while this thread was inside "
                "another. Set a flag there, and make the call from the training loop."
            )

    @contextlib.contextmanager
    def _aborting(self) -> Iterator[None]:
        """After an error in the block this member is out of step with the others, so none of them may go on."""
        try:
            yield
        except BaseException as error:
            self._transport.abort(cause_of(error))
            raise

    def _report_loss(self, culprit: int | None) -> None:
        if culprit is not None and culprit != self.me:
            self._on_lost_rank(self.members.ranks[culprit])


def _record(
    recorder: "Recorder",
    run: Callable[[Label | None, Request, bool], Payloads | None],
    label: Label | None,
    request: Request,
    yields: bool,
) -> Payloads | None:
    try:
        recorder.begin(request, label)
        payloads = recorder.block(run, label, request, yields)
    except BaseException as error:
        recorder.end(request, error)
        raise
    recorder.end(request)
    return payloads


def _is_only_thread() -> bool:
    """Whether nothing in this process can make another call while this thread waits."""
    me = threading.get_ident()
    return all(thread.ident == me or thread.name == THREAD_NAME for thread in threading.enumerate())
