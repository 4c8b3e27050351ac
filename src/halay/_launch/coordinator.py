"""What the agents of a job must learn from each other, and when the job starts and ends. It does no I/O."""

import signal
from collections.abc import Callable
from typing import Any

from halay._control.hub import Hub
from halay._launch.blame import Exit, Failure
from halay._launch.job import Route, list_hosts
from halay._launch.link import Frame, Kind, pack, pack_fields
from halay._launch.scouting import Scouting
from halay._launch.torchrun import Site, master_for


class Coordinator:
    """Hosts are known by their index in the route."""

    def __init__(
        self, route: Route, grace_seconds: float, to_host: Callable[[int, bytes], None], report: Callable[[bytes], None]
    ) -> None:
        self.has_started = False
        self.is_stopping = False  # The ranks have been told to end, so their exit codes say nothing about the cause.
        self._route = route
        self._grace_seconds = grace_seconds
        self._to_host = to_host
        self._report = report
        self._host_of = {rank: host for host, each in enumerate(route.destinations) for rank in each.ranks}
        self._hub = Hub(len(self._host_of), self._answer)
        self._cards: dict[int, dict[str, Any]] = {}  # Of the hosts that are ready.
        self._scouting: Scouting | None = None
        self._sites: list[Site] = []
        self._is_paused = False
        self._has_failed = False
        self._exited: set[int] = set()
        self._survivors: list[str] = []
        self._trouble: Failure | None = None
        self._also_troubled: list[str] = []

    @property
    def is_ending(self) -> bool:
        return self.is_stopping or self._has_failed

    @property
    def all_are_ready(self) -> bool:
        return bool(self._sites)

    def from_launcher(self, frame: Frame) -> None:
        if frame.kind is Kind.STOP:
            self.is_stopping = True
        elif (number := frame.fields()["number"]) in (signal.SIGSTOP, signal.SIGCONT):
            self._is_paused = number == signal.SIGSTOP
        self._to_all(pack(*frame))
        self._start_if_ready()

    def from_agent(self, host: int, frame: Frame) -> None:
        if frame.kind is Kind.READY:
            self._note_ready(host, frame.fields())
        elif frame.kind is Kind.FOUND:
            self._note_findings(host, frame)
        elif frame.kind is Kind.HUB:
            self._hub.receive(frame.rank, frame.fields())
        elif frame.kind is Kind.SUSPECT:
            if frame.rank in self._host_of:
                self._to_host(self._host_of[frame.rank], pack(*frame))
        elif frame.kind is Kind.EXITED:
            self._note_exit(Exit(**frame.fields()))
        elif frame.kind is Kind.ABORTED:
            self.abort(Failure(**frame.fields()))
        elif frame.kind is Kind.FINISHED:
            self._survivors += [f"{pid} on {self._name(host)}" for pid in frame.fields()["survivors"]]
        else:
            self._report(pack(*frame))

    def abort(self, failure: Failure) -> None:
        self._trouble = self._trouble or failure
        if not self.is_stopping:
            self.is_stopping = True
            self._to_all(pack_fields(Kind.STOP, number=signal.SIGTERM, seconds=self._grace_seconds))

    def lose(self, host: int, explain: Callable[[], Failure]) -> None:
        """A host has failed as a whole. Explaining may take time, so only the first is explained."""
        if self._trouble is not None:
            self._also_troubled.append(self._name(host))
        else:
            self._trouble = explain()
            if self.is_ending:  # The verdict may be another.
                self._report(pack_fields(Kind.NOTICE, text=f"lost {self._name(host)} while the job was ending."))
        for rank in self._route.destinations[host].ranks:
            if rank not in self._exited:
                self._hub.rank_exited(rank, "was lost with its host")
        self._fail()
        self.is_stopping |= not self.has_started

    def finish(self) -> None:
        if self._trouble is not None:
            code, text, _ = self._trouble
            if self._also_troubled:
                text += f"\nhalay: the same or another problem hit {list_hosts(self._also_troubled)}."
            self._report(pack_fields(Kind.ABORTED, code=code, text=text))
        self._report(pack_fields(Kind.FINISHED, survivors=self._survivors))

    def _note_ready(self, host: int, card: dict[str, Any]) -> None:
        self._cards[host] = card
        hosts = range(len(self._route.destinations))
        if len(hosts) == 1:
            self._settle([Site(card["port"])])
        elif len(self._cards) == len(hosts) and not self.is_ending:
            self._scouting = Scouting([*map(self._name, hosts)], [self._cards[each] for each in hosts])
            for each in hosts:
                self._to_host(each, self._scouting.errand_for(each))

    def _note_findings(self, host: int, frame: Frame) -> None:
        assert self._scouting is not None
        self._scouting.note(host, frame)
        if self._scouting.is_complete and not self.is_ending:
            sites, problem = self._scouting.conclude()
            if problem:
                self._report(pack_fields(Kind.NOTICE, text=f"starting the ranks, although {problem}"))
            self._settle(sites)

    def _settle(self, sites: list[Site]) -> None:
        self._sites = sites
        if self._route.only_check:
            self._report(pack_fields(Kind.FOUND, sites=sites))
        self._start_if_ready()

    def _start_if_ready(self) -> None:
        if self.all_are_ready and not (self.has_started or self.is_ending or self._is_paused or self._route.only_check):
            self.has_started = True
            for host in range(len(self._sites)):
                self._to_host(host, pack_fields(Kind.START, **master_for(host, self._sites)._asdict()))

    def _note_exit(self, end: Exit) -> None:
        # A rank may fail for the loss of a peer before the order to stop has reached its own host.
        end = end._replace(stopped=end.stopped or self.is_stopping or self._trouble is not None)
        self._exited.add(end.rank)
        self._report(pack_fields(Kind.EXITED, end.rank, **end._asdict()))
        self._hub.rank_exited(end.rank, end.how)
        if end.frozen_for:
            self._to_all(pack(Kind.FROZEN, end.rank))
        if end.failed:
            self._fail()

    def _fail(self) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._to_all(pack(Kind.FAILED))

    def _answer(self, rank: int, message: dict[str, object]) -> None:
        self._to_host(self._host_of[rank], pack_fields(Kind.HUB, rank, **message))

    def _to_all(self, frame: bytes) -> None:
        for host in range(len(self._route.destinations)):
            self._to_host(host, frame)

    def _name(self, host: int) -> str:
        return self._route.destinations[host].name
