"""The switchboard of an elastic job, whose hosts come and go."""

import contextlib
import itertools
import time
from collections.abc import Callable, Sequence

from halay._launch.channel import Channel
from halay._launch.connection import Phase
from halay._launch.dialer import Dialer
from halay._launch.elastic.coordinator import ElasticCoordinator
from halay._launch.elastic.discovery import Discovery, Mishap
from halay._launch.elastic.terms import name_of
from halay._launch.heartbeat import Metronome
from halay._launch.hosts import MAX_RANKS_ON_A_HOST, Host, needs_no_login
from halay._launch.job import Destination, Route, Way
from halay._launch.link import Frame, FrameReader, Kind
from halay._launch.order import Order
from halay._launch.switchboard import Switchboard, serve

_BUSY_SECONDS = 0.01


def main(link: int) -> None:
    serve(link, ElasticSwitchboard)


class ElasticSwitchboard(Switchboard):
    _coordinator: ElasticCoordinator

    def __init__(self, launcher: Channel, reader: FrameReader, order: Order, route: Route, call: list[bytes]) -> None:
        assert route.elasticity is not None
        self._terms = route.elasticity
        self._numbers = itertools.count()
        self._has_news = True
        super().__init__(launcher, reader, order, route, call)

    def _make_coordinator(self) -> ElasticCoordinator:
        def explain(workers: list[int], then: Callable[[str], None]) -> None:
            self._inquiry.explain(workers, then)

        grace_seconds = self._order.grace_seconds
        return ElasticCoordinator(self._terms, grace_seconds, self._dial, self._to_host, self._report, explain)

    def _supervise(self) -> None:
        terms, metronome = self._terms, Metronome()
        self._dialer = Dialer(self._route._replace(destinations=[]), self._order, self._local_input)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._dialer.give_up)
            discovery = None
            if terms.script:
                discovery = Discovery(terms.script, terms.default_slots, self._order.environment)
                cleanup.callback(discovery.close)
            else:
                self._coordinator.offer([(each, len(each.ranks)) for each in self._route.destinations])
            has_looked = discovery is None
            while self._launcher.is_open and not self._is_called_off():
                if discovery and not self._coordinator.is_ending and (found := discovery.poll()) is not None:
                    self._coordinator.offer(found if isinstance(found, Mishap) else self._destinations(found))
                    has_looked = self._has_news = True
                if has_looked and self._has_news:  # Its cost grows with the workers, so output alone doesn't cause it.
                    self._has_news = False
                    self._coordinator.advance()
                for connection in self._dialer.dial(self._unanswered):
                    self._add(connection)
                is_busy = not self._dialer.is_done or (discovery is not None and discovery.is_running)
                self._exchange(_BUSY_SECONDS if is_busy else metronome.seconds_to_beat(time.monotonic()))
                if metronome.take_beat(time.monotonic()):
                    self._beat()
                    self._forget_clients()
                    self._has_news = True

    def _is_called_off(self) -> bool:
        return self._coordinator.is_ending and all(each.phase is Phase.CALLING for each in self._open.values())

    def _dial(self, destination: Destination) -> int:
        self._dialer.call(destination._replace(ranks=[]), len(self._connections))
        return next(self._numbers)

    def _destinations(self, hosts: Sequence[Host]) -> list[tuple[Destination, int]]:
        """The nodes of a Slurm allocation are known already."""
        known = {each.name.lower(): each for each in self._route.destinations}
        return [
            (known.get(host.name.lower()) or self._new_destination(host), min(host.slots, MAX_RANKS_ON_A_HOST))
            for host in hosts
        ]

    def _new_destination(self, host: Host) -> Destination:
        if needs_no_login(host):
            return Destination(host.name, Way.LOCAL, [])
        return Destination(host.name, Way.SSH, [], host.user, host.port or self._terms.ssh_port)

    def _order_for(self, host: int) -> Order:
        destination = self._connections[host].destination
        return super()._order_for(host)._replace(elastic_host=name_of(destination))

    def _receive(self, host: int, frame: Frame) -> None:
        self._has_news |= frame.kind not in (Kind.STDOUT, Kind.STDERR, Kind.BEAT)
        super()._receive(host, frame)

    def _hang_up(self, host: int) -> None:
        self._has_news = True
        super()._hang_up(host)

    def _forget_clients(self) -> None:
        for host in [host for host, each in self._connections.items() if host not in self._open and each.has_exited]:
            self._owed_credit.discard(host)
            self._connections.pop(host).close()
