"""The ranks behind one of torch.distributed's process groups.

Only its members take part in making it, and the default group may be another back end's. So it is no process set of a
session: it meets by itself, through the store that torch hands it.
"""

import atexit
import contextlib
import dataclasses
import functools
import json
import os
import time
from typing import Any, NamedTuple

from halay._config import Launcher, Patience, Settings, read_settings
from halay._control.client import report_loss
from halay._control.patience import StartWatch
from halay._diagnosis.presence import presence
from halay._engine.engine import Engine
from halay._engine.faults import describe_fault
from halay._errors import HorovodInternalError
from halay._plan.members import Wording
from halay._request import Kind, Payloads, Request, Signature
from halay._runtime.appearance import appear
from halay._runtime.attendance import Attendance, list_briefly
from halay._runtime.meeting.arrival import arrive_through
from halay._runtime.register import register
from halay._runtime.vigil import Vigil
from halay._runtime.wiring import Wiring
from halay._transport import shared_memory
from halay._transport.interface import Cause

_WORDING = Wording(
    shut_down="destroyed the process group",
    start_again="To go on, destroy the group and make it again on every rank.",
    same_calls="Every rank of a group must make the same calls, in the same order.",
    time_limit="The limit is the group's `timeout`, or --stall-check-shutdown-time-seconds if that is less.",
)
_LOSSES = (Cause.DIED, Cause.EXITED, Cause.FROZEN, Cause.UNREACHABLE)
_NEWS_SECONDS = 0.2  # A store may learn of a rank's end sooner than the groups do.


class Invitation(NamedTuple):
    store: Any
    ranks: tuple[int, ...]  # In the default group.
    member: int
    name: str | None  # None for the default group.
    seconds: float  # For the meeting, and for each call.


class Group:
    def __init__(self, invitation: Invitation) -> None:
        store, ranks, member, name, seconds = invitation
        self._launched = launched = read_settings(has_communicator=True)
        self._call = call = "init_process_group()" if name is None else "new_group()"
        self._is_supervised = False
        # What shows that a member will make no further group. torch ends every group with the default one.
        self._departures = (*_LOSSES, Cause.SHUT_DOWN) if name is None else _LOSSES
        settings = _for_group(launched, ranks[member], seconds)
        shared_memory.select_kernels(settings.kernels)
        appear(launched)
        with presence.meet(call, ranks), contextlib.ExitStack() as lasting, contextlib.ExitStack() as passing:
            watch = StartWatch(settings, call, "Allow more time with its `timeout`.")
            check = functools.partial(_raise_for_a_lost_rank, call, ranks)
            try:
                arrival = arrive_through(store, settings, ranks, watch, check, passing)
            except HorovodInternalError:
                raise
            except RuntimeError:  # The store's, whose server may have ended with a rank.
                time.sleep(_NEWS_SECONDS)
                check()
                raise
            if name is None:
                appear(launched, arrival)
            presence.seat_if_unseated(ranks[member])
            engines: dict[int, Engine] = {}
            title = "the default group" if name is None else f"group {name} ({list_briefly(ranks)})"
            self._attendance = attendance = Attendance(arrival, engines, title)
            attendance.numbers = [None] * (max(ranks) + 1)
            lasting.enter_context(presence.attending(attendance))

            wiring = Wiring(arrival, launched, ranks, attendance.note_transport, self._report_loss, _WORDING)
            engine = wiring.make_engine(tuple(range(len(ranks))), call, functools.partial(wiring.connect_all, call))
            self.engine = engines[0] = engine
            try:
                has_timeline = self._introduce()
                lasting.callback(register.remove, engine)
                attendance.note_engine(0, engine)
                if name is None and len(ranks) > 1 and not self._is_supervised:
                    vigil = Vigil(arrival, engine.members, engine.fault, _abort_for_frozen_rank)
                    lasting.callback(vigil.close)
                    vigil.start(wiring.hosts, self._agree)
                attendance.begin_timing(engine, launched, call, has_timeline)
            except BaseException:
                engine.close(Cause.FAILED)
                raise
            self._cleanup = lasting.pop_all()
        self.is_forked = False
        _open.append(self)

    def set_time_limit(self, seconds: float) -> None:
        self.engine.stalls.patience = _for_group(self._launched, 0, seconds).stall

    def close(self, cause: Cause) -> None:
        if self in _open:
            _open.remove(self)
            with self._cleanup:
                self.engine.close(cause)

    def _introduce(self) -> bool:
        """Learn where the members answer questions, and whether all are ranks that our launcher watches.

        It returns whether the group has a timeline.
        """
        launched, ranks = self._launched, self.engine.members.ranks
        place = launched.placement
        is_ours = launched.launcher is Launcher.HALAY and launched.worker is None
        is_ours = is_ours and place.rank == ranks[self.engine.me] and place.size > max(ranks)
        own = [is_ours, presence.address and presence.address.number, register.has_timeline(launched)]
        posts = [json.loads(post or b"") for post in self._agree(json.dumps(own).encode())]
        self._is_supervised = all(is_ours for is_ours, _, _ in posts)
        numbers = {rank: number for rank, (_, number, _) in zip(ranks, posts, strict=True)}
        self._attendance.numbers = [numbers.get(rank) for rank in range(max(ranks) + 1)]
        return bool(posts[0][2])

    def _agree(self, payload: bytes) -> Payloads:
        return self.engine.run(Request(Signature(Kind.AGREEMENT), self._call, payload=payload)) or ()

    def _report_loss(self, rank: int) -> None:
        if self._is_supervised:
            report_loss(self._launched, rank)


_open: list[Group] = []


def _for_group(launched: Settings, rank: int, seconds: float) -> Settings:
    """As if no agent had started the rank: the members of a group need not be the ranks of one launch."""
    return dataclasses.replace(
        launched,
        launcher=Launcher.TORCHRUN,
        placement=dataclasses.replace(launched.placement, rank=rank),
        rendezvous=None,
        secret="",
        uses_mpi=False,
        worker=None,
        start=Patience(launched.start.warn_after, seconds),
        stall=Patience(launched.stall.warn_after, min(seconds, launched.stall.fail_after)),
    )


def _raise_for_a_lost_rank(call: str, ranks: tuple[int, ...]) -> None:
    """A store cannot tell that a rank will never come. An earlier group can."""
    for group in list(_open):
        members = group.engine.members
        if (fault := group.engine.fault()) and fault[0] in group._departures and members.ranks[fault[1]] in ranks:
            group._report_loss(members.ranks[fault[1]])
            raise HorovodInternalError(describe_fault(call, Cause(fault[0]), fault[1], members, group.engine.me))


def _abort_for_frozen_rank(rank: int) -> None:
    for group in list(_open):
        group._attendance.abort_for_frozen_rank(rank)


def _close_all() -> None:
    for group in reversed(_open.copy()):
        group.close(Cause.EXITED)


def _after_fork() -> None:
    """What the groups hold is the parent's to release."""
    for group in _open:
        group.is_forked = True
    _parents_groups.extend(_open)
    _open.clear()


_parents_groups: list[Group] = []
atexit.register(_close_all)
os.register_at_fork(after_in_child=_after_fork)
