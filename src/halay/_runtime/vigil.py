"""The heartbeat under other launchers, where no agent watches the ranks, so they watch each other.

A host's first rank and its other ranks do, and so do the first ranks of hosts that are neighbours in the tree.
"""

import atexit
import contextlib
import json
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable

from halay import _native
from halay._config import FREEZE_ADVICE
from halay._control.door import ANSWER_SECONDS, CHECK_SECONDS, Door, call
from halay._control.seating import tree_neighbours
from halay._diagnosis.presence import presence
from halay._diagnosis.pulse import Pulse, find_pulse, tick_seconds
from halay._diagnosis.sockets import Address, Peer
from halay._diagnosis.survey import announce_freeze
from halay._diagnosis.threads import start_unseen
from halay._errors import HorovodInternalError, notice
from halay._plan.members import Members
from halay._request import Payloads
from halay._runtime.job_hosts import JobHosts
from halay._runtime.meeting.arrival import Arrival
from halay._transport.forks import close_in_children
from halay._transport.interface import Cause


class Vigil:
    def __init__(
        self,
        arrival: Arrival,
        members: Members,
        job_fault: Callable[[], tuple[int, int] | None],
        abort_for_frozen: Callable[[int], None],
    ) -> None:
        self._arrival, self._members, self._rank = arrival, members, arrival.placement.rank
        self._job_fault, self._abort_for_frozen = job_fault, abort_for_frozen
        self._pulses: dict[int, Pulse] = {}
        self._here: dict[int, Address] = {}  # The other ranks of this host.
        self._is_over = threading.Event()
        self._has_stopped_watching: threading.Event | None = None
        self._answered: list[socket.socket] = []  # Copies of the connections on which other hosts ping this rank.

    def start(self, hosts: JobHosts | None, exchange: Callable[[bytes], Payloads]) -> list[Address | None]:
        """Every rank calls it. It returns where each answers."""
        here = hosts.ranks[hosts.host_of[self._rank]] if hosts else self._members.ranks
        is_leader = self._rank == here[0]
        with Door(hosts.ip_of(self._rank)) if hosts and is_leader else contextlib.nullcontext() as door:
            posts = exchange(json.dumps([presence.address, door and door.port]).encode())
            places, ports = zip(*(json.loads(post or b"") for post in posts), strict=True)
            if hosts and door:
                self._link_leaders(hosts, door, ports)
        addresses = [place and Address(*place) for place in places]
        self._here = {rank: addresses[rank] for rank in here if addresses[rank] and rank != self._rank}
        for rank in self._here.keys() & set(here[1:] if is_leader else here[:1]):
            if pulse := find_pulse(self._here[rank]):
                self._pulses[rank] = pulse
        if self._arrival.settings.heartbeat_seconds < math.inf:
            self._has_stopped_watching = start_unseen(self._watch)
        return addresses

    def close(self) -> None:
        self._is_over.set()
        if self._has_stopped_watching:
            self._has_stopped_watching.wait()
        for connection in self._answered:  # Another host cannot tell a slow exit from a freeze.
            with connection, contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        for pulse in self._pulses.values():
            pulse.close()

    def _link_leaders(self, hosts: JobHosts, door: Door, ports: tuple[int, ...]) -> None:
        """Each edge has two connections, one for the pings of either end."""
        secret = self._arrival.settings.secret
        door.open(secret, f"pulse {self._rank}")
        above, children = tree_neighbours(hosts.host_of[self._rank], len(hosts.ranks))
        for pings in () if above is None else (True, False):
            parent, hello = hosts.ranks[above or 0][0], {"rank": self._rank, "pings": pings}
            try:
                self._keep(call(hosts.ip_of(parent), ports[parent], secret, f"pulse {parent}", hello), parent, pings)
            except OSError as error:
                raise HorovodInternalError(
                    f"init(): rank {self._rank} cannot connect to {self._members.describe([parent])}: {error}"
                ) from None
        awaited, deadline = 2 * len(children), time.monotonic() + 2 * ANSWER_SECONDS
        while awaited and self._job_fault() is None:  # The next call reports a fault.
            if caller := door.take(CHECK_SECONDS):
                self._keep(caller[1], caller[0]["rank"], not caller[0]["pings"])
                awaited -= 1
            elif time.monotonic() > deadline:
                raise HorovodInternalError(
                    f"init(): not all the hosts that should connect to {self._members.describe([self._rank])} have."
                )

    def _keep(self, connection: socket.socket, rank: int, pings: bool) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if pings:
            self._pulses[rank] = Pulse(Peer(close_in_children(connection), 0))
        else:
            self._answered.append(close_in_children(connection))
            _native.serve_pulse(os.dup(connection.fileno()), False)

    def _watch(self) -> None:
        limit = self._arrival.settings.heartbeat_seconds
        tick = tick_seconds(limit)
        while not self._is_over.wait(tick):
            # Only the set of all ranks is sure to hold both the frozen rank and one that watches it.
            if (fault := self._job_fault()) and fault[0] == Cause.FROZEN:
                self._abort_for_frozen(fault[1])
            for rank, pulse in list(self._pulses.items()):
                if not pulse.has_ended:
                    pulse.tick()
                if not pulse.has_ended and pulse.silent_ticks * tick >= limit:
                    self._convict(rank, limit)

    def _convict(self, rank: int, limit: float) -> None:
        if (self._job_fault() or (None,))[0] != Cause.FROZEN:
            notice(f"{self._members.describe([rank])} was frozen for {limit:g} s. {FREEZE_ADVICE}")
        # Any abort may make this process exit, so the order matters.
        if (pulse := self._pulses.pop(rank)).pid:
            atexit.register(_kill_if_still_frozen, pulse, os.getpid(), time.monotonic() + 2 * tick_seconds(limit))
        else:
            pulse.close()
        if frozen := self._here.get(rank):
            others = [address.number for address in self._here.values() if address != frozen]
            announce_freeze(frozen.job, others, frozen.number, waits=True)
        self._abort_for_frozen(rank)


def _kill_if_still_frozen(pulse: Pulse, observer: int, not_before: float) -> None:
    """srun would wait for it for ever. Any sooner, and the launcher would end its peers before they have said why."""
    if os.getpid() == observer:
        time.sleep(max(0.0, not_before - time.monotonic()))
        pulse.tick()
        if pulse.silent_ticks and not pulse.has_ended:
            with contextlib.suppress(OSError):
                os.kill(pulse.pid, signal.SIGKILL)
