"""What exists between init() and shutdown()."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from halay._config import Launcher, Settings
from halay._control.client import report_loss
from halay._control.door import Door
from halay._diagnosis.presence import presence
from halay._engine.engine import Engine
from halay._plan.members import Members
from halay._request import Kind, Payloads, Request, Signature
from halay._runtime import membership
from halay._runtime.appearance import appear, appear_on_import
from halay._runtime.attendance import Attendance
from halay._runtime.job_hosts import JobHosts
from halay._runtime.meeting.arrival import arrive
from halay._runtime.register import register
from halay._runtime.vigil import Vigil
from halay._runtime.wiring import Connect, Wiring
from halay._transport import rehearsal, shared_memory
from halay._transport.interface import Cause, Transport

GLOBAL_ID = 0

appear_on_import()


class Session:
    def __init__(self, settings: Settings, among: Sequence[int] = (), comm: Any = None) -> None:
        """The job is the launcher's ranks `among`, or those of the communicator `comm`, or else all."""
        shared_memory.select_kernels(settings.kernels)
        self._settings = settings
        # Every process set by its id, and an engine for each that holds this rank.
        self.ranks: dict[int, tuple[int, ...]] = {}
        self.engines: dict[int, Engine] = {}
        self._job_fault: Callable[[], tuple[int, int] | None] = lambda: None
        # Whether a call has raised because a peer was lost.
        self.has_failed_a_call = False
        appear(settings)
        if settings.worker is not None:
            presence.seat(None)
        with presence.meet("init()", among), contextlib.ExitStack() as lasting, contextlib.ExitStack() as passing:
            self._arrival = arrival = arrive(settings, among, comm, lasting, passing)
            appear(settings, arrival)
            self._attendance = Attendance(arrival, self.engines)
            presence.seat(None if arrival.is_aside else arrival.placement.rank)
            lasting.enter_context(presence.attending(self._attendance))
            self.placement = arrival.placement
            self.communicator = arrival.communicator
            self.uses_mpi = settings.uses_mpi and arrival.communicator is not None
            everyone = tuple(range(self.placement.size))
            self._wiring = Wiring(arrival, settings, everyone, self._abort_with_generation, self._report_loss)
            self._start_engine(GLOBAL_ID, everyone, "init()", functools.partial(self._wiring.connect_all, "init()"))
            self.ranks[GLOBAL_ID] = everyone
            if settings.launcher is not Launcher.HALAY and len(everyone) > 1:
                self._keep_vigil(lasting)
            self._cleanup = lasting.pop_all()

    @property
    def is_homogeneous(self) -> bool:
        return self._wiring.hosts is None or len(set(map(len, self._wiring.hosts.ranks))) == 1

    @property
    def is_aside(self) -> bool:
        return self._arrival.is_aside

    @property
    def launched_size(self) -> int:
        """How many ranks the launcher started. The session may hold only some of them."""
        return self._arrival.settings.placement.size

    def own_ip(self, among: Members) -> str:
        """Where these ranks reach this one. If they share a host, nobody else does."""
        job = self._wiring.hosts
        return job.ip_of(self.placement.rank) if job and among.spans_hosts else "127.0.0.1"

    def fault(self) -> tuple[int, int] | None:
        """The `Cause` and the rank behind it, once the set of all ranks has ended."""
        return self._job_fault()

    def abort(self) -> None:
        """Fail every call, here and on the peers, and wait until none touches its tensors. `rank()` still answers."""
        fault = self._job_fault()
        self._job_fault = lambda: fault  # A closed transport no longer knows.
        for engine in list(self.engines.values()):
            engine.close(Cause.FAILED)

    def agree(self, call: str, note: str, payload: bytes = b"") -> Payloads:
        """Raise on every rank unless all are making this call with the same note. Returns their payloads."""
        return self.engines[GLOBAL_ID].run(Request(Signature(Kind.AGREEMENT, note=note), call, payload=payload)) or ()

    def begin_timing(self, call: str, has_timeline: bool) -> None:
        self._attendance.begin_timing(self.engines[GLOBAL_ID], self._settings, call, has_timeline)

    def find(self, ranks: tuple[int, ...]) -> int | None:
        return next((set_id for set_id, known in self.ranks.items() if known == ranks), None)

    def add(self, ranks: tuple[int, ...], call: str) -> int:
        """Every rank adds the same sets in the same order, and so gives them the same ids."""
        if self.is_aside:
            rehearsal.refuse(call)
        set_id = next(number for number in itertools.count(GLOBAL_ID) if number not in self.ranks)
        job = self._wiring.hosts
        with presence.meet(call, [number for rank in ranks if (number := self._attendance.numbers[rank]) is not None]):
            if job and len(job.group(ranks)) > 1:
                self._add_across_hosts(set_id, ranks, job, call)
            elif self.placement.rank in ranks:
                self._start_engine(set_id, ranks, call, functools.partial(self._wiring.attach, ranks, call))
        self.ranks[set_id] = ranks
        if self._arrival.settings.launcher is not Launcher.HALAY:
            self.agree(call, "added the set")  # Until now, the ranks that hold a rendezvous had to stay.
        return set_id

    def remove(self, set_id: int, cause: Cause = Cause.SHUT_DOWN) -> None:
        del self.ranks[set_id]
        if engine := self.engines.pop(set_id, None):
            self._attendance.note_removal(engine)
            try:
                engine.close(cause)
            finally:
                register.remove(engine)

    def close(self, cause: Cause) -> None:
        with self._cleanup:
            for set_id in list(self.ranks):
                self.remove(set_id, cause)

    def _keep_vigil(self, lasting: contextlib.ExitStack) -> None:
        members = self.engines[GLOBAL_ID].members
        vigil = Vigil(self._arrival, members, self.fault, self._attendance.abort_for_frozen_rank)
        lasting.callback(vigil.close)
        try:
            addresses = vigil.start(
                self._wiring.hosts, functools.partial(self.agree, "init()", "started its heartbeat")
            )
        except BaseException:
            self.remove(GLOBAL_ID, Cause.FAILED)
            raise
        self._attendance.numbers = [address and address.number for address in addresses]

    def _start_engine(self, set_id: int, ranks: tuple[int, ...], call: str, connect: Connect) -> None:
        self.engines[set_id] = engine = self._wiring.make_engine(ranks, call, connect)
        if set_id == GLOBAL_ID:
            self._job_fault = engine.fault
        self._attendance.note_engine(set_id, engine)

    def _abort_with_generation(self, transport: Transport, ranks: tuple[int, ...]) -> None:
        """The roster of an elastic job knows of losses that a transport would notice late, or never."""
        self._attendance.note_transport(transport, ranks)

        def abort(lost: int | None) -> None:
            culprit = ranks.index(lost if lost in ranks else self.placement.rank)
            transport.abort(Cause.DIED, culprit)
            for engine in list(self.engines.values()):
                if engine.members.ranks == ranks:
                    engine.courier.abort(Cause.DIED, culprit)

        if (member := membership.of_this_process()) and not self.is_aside:
            member.on_failure(abort)

    def _report_loss(self, rank: int) -> None:
        self.has_failed_a_call = True
        if not self.is_aside:
            report_loss(self._arrival.settings, self._arrival.known_as[rank])

    def _add_across_hosts(self, set_id: int, ranks: tuple[int, ...], job: JobHosts, call: str) -> None:
        rank = self.placement.rank
        is_leader = any(ranks[members[0]] == rank for members in job.group(ranks))
        with Door(job.ip_of(rank)) if is_leader else contextlib.nullcontext() as door:
            posts = self.agree(call, "opened the set", str(door.port).encode() if door else b"")
            ports = {leader: int(port) for leader, port in enumerate(posts) if port}
            if rank in ranks:
                connect = functools.partial(self._wiring.connect_subset, ranks, call, door, ports, self._job_fault)
                self._start_engine(set_id, ranks, call, connect)
