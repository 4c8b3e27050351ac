"""Puts the parts together, behind the interface that the engine knows."""

import contextlib
import socket
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from halay import _native
from halay._errors import HorovodInternalError
from halay._request import Address, Addresses, Label
from halay._transport.between.alarms import Alarms
from halay._transport.between.host import LEADER, Host, Phase
from halay._transport.between.moves import Moves
from halay._transport.between.network import Network, NetworkError
from halay._transport.between.pipeline import Pipeline
from halay._transport.between.rounds import HostRounds, ticket_for
from halay._transport.between.sums import Sums
from halay._transport.between.tree import Edge, Tree
from halay._transport.between.waits import Waiter
from halay._transport.forks import close_in_children
from halay._transport.interface import Cause, Fault, OnWait
from halay._transport.silence import DOUBT_SECONDS

_Result = TypeVar("_Result")
# By now the other hosts have said who is late. If none has, the neighbour itself is frozen or very busy.
_SILENCE_SECONDS = 3.0

ConnectNetwork = Callable[[Callable[[bytes], list[bytes]]], Network]


class Neighbour(NamedTuple):
    """The leader of another host, and the two connections to it."""

    member: int
    rounds: socket.socket
    alarms: socket.socket


class BetweenHosts:
    """Set it up with `link` on the leader, any number of `confer`, and `start`."""

    def __init__(
        self, attach: Callable[[OnWait], _native.Channel], host: int, members: Sequence[int], me: int, on_wait: OnWait
    ) -> None:
        self._on_wait = on_wait
        self._is_started = self._is_known_everywhere = False
        self._waited = 0.0
        self._host = Host(attach(self._tick), host, members, me)
        self._waiter = Waiter(self._host, self._tick_for_hosts)
        self._rounds = HostRounds(self._host)
        self._cleanup = contextlib.ExitStack()
        self._alarms: list[Alarms] = []

    def link(self, parent: Neighbour | None, children: Sequence[Neighbour], unreachable_seconds: float) -> None:
        neighbours = [*children, parent] if parent else children
        for neighbour in neighbours:
            for connection in (neighbour.rounds, neighbour.alarms):
                self._cleanup.enter_context(close_in_children(connection))
        edges = [Edge(neighbour.rounds, neighbour.member, self._waiter) for neighbour in neighbours]
        self._rounds.tree = Tree(edges[-1] if parent else None, edges[: len(children)])
        self._rounds.alarms = Alarms(self._host, [(n.alarms, n.member) for n in neighbours], unreachable_seconds)
        self._alarms.append(self._rounds.alarms)

    def confer(self, post: bytes, conclude: Callable[[bytes], bytes]) -> bytes:
        """For every member: what the first leader concludes from the leaders' posts, joined in the hosts' order."""
        return self._call(self._rounds.cross, ticket_for(b"start"), post, b"".join, conclude) or b""

    def start(self, members_by_host: Sequence[Sequence[int]], connect: ConnectNetwork) -> None:
        """`connect` is called on the leader, with a function that swaps posts with the other leaders."""
        self._host.learn(members_by_host)
        pipeline = Pipeline(self._host, self._waiter)
        self._sums = Sums(self._host, self._rounds, pipeline)
        self._moves = Moves(self._host, pipeline)
        if self._host.is_leader:
            pipeline.network = self._call(self._connect, connect, counts=False)
            self._cleanup.callback(pipeline.release)
        self.exchange(b"")
        self._is_started = True

    def agree(self, digest: bytes, label: Label, payload: bytes, /) -> list[bytes] | None:
        return self._call(self._rounds.agree, digest, label, payload)

    def exchange(self, post: bytes, /) -> list[bytes]:
        return self._call(self._rounds.exchange, post)

    def listen(self) -> bool:
        return self._call(self._rounds.listen, counts=False)

    def allreduce(
        self, layouts: bytes, sources: Addresses, targets: Addresses, digest: bytes = b"", label: Label = 0, /
    ) -> bool:
        return self._call(self._sums.allreduce, layouts, sources, targets, digest, label)

    def broadcast(self, layouts: bytes, sources: Addresses, targets: Addresses, root: int, /) -> object:
        return self._call(self._moves.broadcast, layouts, sources, targets, root)

    def reducescatter(self, layout: bytes, source: Addresses, target: Addresses, shares: Sequence[int], /) -> object:
        return self._call(self._sums.reducescatter, layout, source, target, shares)

    def allgather(self, source: Address | None, target: Address | None, shares: Sequence[int], /) -> object:
        return self._call(self._moves.allgather, source, target, shares)

    def alltoall(
        self,
        source: Address | None,
        sent: Sequence[int],
        target: Address | None,
        received: Sequence[int],
        longest: int,
        /,
    ) -> object:
        return self._call(self._moves.alltoall, source, sent, target, received, longest)

    def members_by_host(self) -> Sequence[Sequence[int]]:
        return self._host.members_by_host

    def late_members(self) -> list[int]:
        host = self._host
        if (own := host.late_members()) or host.phase is not Phase.RUNNING or not host.is_leader:
            return own
        if (late := self._rounds.alarms.late_members()) or self._waited < _SILENCE_SECONDS:
            return late
        if host.awaited_leader is not None:
            return [host.awaited_leader]
        # The network doesn't say which of the other leaders it waits for.
        return [members[LEADER] for members in host.members_by_host if members[LEADER] != host.me]

    def wake(self) -> None:
        self._host.channel.wake()

    def fault(self) -> tuple[int, int] | None:
        return self._host.fault()

    def abort(self, cause: Cause, culprit: int | None = None, /) -> None:
        """Whoever names a culprit knows of it from outside, and tells every host. So `close` need not wait for them."""
        if culprit is None:
            self._host.channel.abort(cause)
        else:
            self._is_known_everywhere = True
            self._host.fail(cause, culprit)

    def close(self) -> None:
        self.abort(Cause.SHUT_DOWN)
        try:
            while self._alarms:
                self._alarms.pop().close(lambda: self._is_known_everywhere)
        finally:
            self._host.close()
            self._cleanup.close()

    def _connect(self, connect: ConnectNetwork) -> Network:
        def exchange(post: bytes) -> list[bytes]:
            self._host.raise_any_fault()  # Rounds that keep coming never wait, and so never look.
            return self._rounds.exchange_between_leaders(post)

        try:
            network = connect(exchange)
        except NetworkError as error:
            if (host := error.host) is not None:
                self._waiter.await_fault(DOUBT_SECONDS)
                self._watch_for_cuts(lambda: host)
            self._waiter.explain(HorovodInternalError(str(error)))
        self._cleanup.callback(network.close)
        self._watch_for_cuts(network.find_silent_host)
        return network

    def _watch_for_cuts(self, find_host: Callable[[], int | None]) -> None:
        leaders = [members[LEADER] for members in self._host.members_by_host]
        self._rounds.alarms.find_unreachable = lambda: None if (host := find_host()) is None else leaders[host]

    def _call(self, work: Callable[..., _Result], *arguments: Any, counts: bool = True) -> _Result:
        """Every leader counts the same calls: a void round is none, as not all hosts may have seen it."""
        host = self._host
        try:
            host.phase = Phase.RUNNING
            result = work(*arguments)
            host.finished_calls += counts and bool(result)
            return result
        except Fault as fault:
            raise Fault(*host.translate(*fault.args)) from None
        finally:
            host.phase = Phase.IDLE

    def _tick(self, waited: float) -> None:
        # Further into a call, a member waits for its leader, who alone knows the reason and so speaks for the host.
        if self._is_started and (self._host.is_leader or self._host.phase is not Phase.RUNNING):
            self._waited = 0.0
            self._on_wait(waited)

    def _tick_for_hosts(self, waited: float) -> None:
        self._waited = waited
        if self._is_started and self.late_members():
            self._on_wait(waited)
