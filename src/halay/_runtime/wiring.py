"""From ranks that have arrived to engines that connect them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from halay import _native
from halay._config import Settings, usable_cores
from halay._control.client import meet
from halay._control.door import Door
from halay._control.patience import warning_while_hosts_connect
from halay._engine.engine import Engine
from halay._engine.faults import explain_fault
from halay._engine.messages.switch import Abroad, Switch
from halay._plan.members import Members, Wording
from halay._runtime.job_hosts import JobHosts
from halay._runtime.meeting.arrival import Arrival
from halay._transport import rehearsal, shared_memory
from halay._transport.interface import Cause, Fault, OnWait, Transport

if TYPE_CHECKING:
    from halay._transport.between.transport import BetweenHosts

Connect: TypeAlias = Callable[[OnWait], Transport]


class Wiring:
    """Its methods take ranks as the arrival numbers them. Engines and callbacks get their `known_ranks`."""

    def __init__(
        self,
        arrival: Arrival,
        launched: Settings,
        known_ranks: Sequence[int],
        on_transport: Callable[[Transport, tuple[int, ...]], None],
        on_lost_rank: Callable[[int], None],
        wording: Wording | None = None,
    ) -> None:
        """`known_ranks` has the number by which the script knows each rank. It differs for a torch subgroup."""
        self.hosts: JobHosts | None = None  # Once all ranks are connected, and only if there are several.
        self._arrival = arrival
        self._rank = arrival.placement.rank
        self._known_ranks = known_ranks
        self._on_transport = on_transport
        self._on_lost_rank = on_lost_rank
        self._wording = wording or Wording()
        self._is_crowded = max(arrival.placement.local_size, launched.placement.local_size) > usable_cores()

    def make_engine(self, ranks: tuple[int, ...], call: str, connect: Connect) -> Engine:
        # The engine needs the members' hosts, which are known only once the transport is up.
        engine: Engine | None = None

        def on_wait(waited: float) -> None:
            if engine is not None:
                engine.check_for_stall(waited)

        transport = connect(on_wait)
        members, settings = self._members(ranks), self._arrival.settings
        self._on_transport(transport, members.ranks)
        address = self.hosts.ip_of(self._rank) if self.hosts else "127.0.0.1"
        me = ranks.index(self._rank)
        with self._connecting(transport, ranks, call):
            switch = Switch(me, len(ranks), self._is_crowded, self._abroad(ranks) if members.spans_hosts else None)
            try:
                switch.learn(transport.exchange(switch.card))
            except BaseException:
                switch.close(Cause.FAILED)
                raise
        backends = settings.device_backends
        engine = Engine(members, me, transport, settings.stall, self._on_lost_rank, backends, address, switch)
        return engine

    def connect_all(self, call: str, on_wait: OnWait) -> Transport:
        arrival, ranks = self._arrival, tuple(range(self._arrival.placement.size))
        if arrival.is_aside:
            return rehearsal.Rehearsal(len(ranks))
        if (seat := arrival.seat) is None:
            return self.attach(ranks, call, on_wait)
        from halay._runtime.hosts import connect_job

        with self._spanning(ranks, seat.host, seat.neighbours, call, on_wait) as transport:
            self.hosts = connect_job(transport, arrival, seat, arrival.door)
        return transport

    def connect_subset(
        self,
        ranks: tuple[int, ...],
        call: str,
        door: Door | None,
        ports: Mapping[int, int],
        job_fault: Callable[[], tuple[int, int] | None],
        on_wait: OnWait,
    ) -> Transport:
        """For some of the ranks, which span hosts. Leaders have a `door`, and `ports` has those of all the doors."""
        from halay._runtime.hosts import connect_subset

        assert self.hosts is not None
        groups, me = self.hosts.group(ranks), ranks.index(self._rank)
        host = next(number for number, members in enumerate(groups) if me in members)
        with self._spanning(ranks, host, groups[host], call, on_wait) as transport:
            connect_subset(transport, self._arrival, self.hosts, ranks, door, ports, job_fault)
        return transport

    def attach(self, ranks: Sequence[int], call: str, on_wait: OnWait) -> _native.Channel:
        """The shared memory of these ranks, which are all on this host."""
        channel, arrival = None, self._arrival
        try:
            with meet(arrival.settings, [arrival.known_as[rank] for rank in ranks], call) as memory:
                channel = shared_memory.attach(memory, ranks.index(self._rank), len(ranks), self._is_crowded, on_wait)
        except BaseException:
            if channel is not None:
                channel.close()
            raise
        return channel

    @contextlib.contextmanager
    def _spanning(
        self, ranks: tuple[int, ...], host: int, members: Sequence[int], call: str, on_wait: OnWait
    ) -> Iterator["BetweenHosts"]:
        """The block connects the transport to the other hosts."""
        from halay._transport.between.transport import BetweenHosts

        me, known = ranks.index(self._rank), self._members(ranks).ranks
        attach = functools.partial(self.attach, [ranks[member] for member in members], call)
        transport = BetweenHosts(attach, host, members, me, on_wait)
        with self._connecting(transport, ranks, call):
            self._on_transport(transport, known)
            with (
                contextlib.nullcontext() if me else warning_while_hosts_connect(self._arrival.settings, call, known[0])
            ):
                yield transport

    @contextlib.contextmanager
    def _connecting(self, transport: Transport, ranks: tuple[int, ...], call: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            transport.abort(Cause.FAILED)
            transport.close()
            if not isinstance(error, Fault):
                raise
            members = self._members(ranks)
            self._on_lost_rank(members.ranks[error.args[1]])
            raise explain_fault(error, call, members, ranks.index(self._rank)) from None

    def _abroad(self, ranks: tuple[int, ...]) -> Abroad:
        job, settings = self.hosts, self._arrival.settings
        assert job is not None
        here = job.host_of[self._rank]
        ips = {member: job.ip_of(rank) for member, rank in enumerate(ranks) if job.host_of[rank] != here}
        return Abroad(job.ip_of(self._rank), ips, settings.secret, settings.unreachable_seconds)

    def _members(self, ranks: tuple[int, ...]) -> Members:
        known = tuple(self._known_ranks[rank] for rank in ranks)
        if self.hosts is None:
            seat = self._arrival.seat  # If there is one, init() has failed before it learned the other hosts' names.
            here, hostname = set(ranks if seat is None else seat.neighbours), self._arrival.placement.hostname
            return Members(known, tuple(hostname if r in here else "another host" for r in ranks), False, self._wording)
        numbers = [self.hosts.host_of[rank] for rank in ranks]
        return Members(known, tuple(self.hosts.names[host] for host in numbers), len(set(numbers)) > 1, self._wording)
