"""Stands between the director and the agents: it turns frames into news, and decisions into frames."""

import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from halay._config import Placement
from halay._control.messages import Message
from halay._launch.blame import Exit, Failure
from halay._launch.elastic.director import Director
from halay._launch.elastic.discovery import Mishap
from halay._launch.elastic.terms import name_of
from halay._launch.elastic.workers import Worker
from halay._launch.job import Destination, Elasticity
from halay._launch.link import Frame, Kind, pack, pack_fields

_LEFTOVER_SECONDS = 0.5


@dataclass
class _Site:
    """A host whose agent is running or on its way."""

    name: str
    is_ready: bool = False
    unstarted: list[Worker] = field(default_factory=list)


class ElasticCoordinator:
    """It offers the switchboard what `Coordinator` does. Hosts are known by the number that `call` gives."""

    has_started = False  # An agent that cannot carry out its order is always a lost host, and never the job's end.

    def __init__(
        self,
        terms: Elasticity,
        grace_seconds: float,
        call: Callable[[Destination], int],
        to_host: Callable[[int, bytes], None],
        report: Callable[[bytes], None],
        explain: Callable[[list[int], Callable[[str], None]], None],
    ) -> None:
        self.director = Director(terms, self, self._job_time)
        self._script = terms.script
        self._grace_seconds = grace_seconds
        self._call, self._to_host, self._report, self._explain = call, to_host, report, explain
        self._destinations: dict[str, Destination] = {}
        self._sites: dict[int, _Site] = {}
        self._host_named: dict[str, int] = {}
        self._failure: Failure | None = None
        self._survivors: list[str] = []
        self._mishap = ""
        self._paused_at: float | None = None
        self._paused_seconds = 0.0

    @property
    def is_ending(self) -> bool:
        return self.director.is_ending

    def offer(self, hosts: Sequence[tuple[Destination, int]] | Mishap) -> None:
        if not isinstance(hosts, Mishap):
            named = _name_apart(hosts)
            self._destinations = {name: destination for name, (destination, _) in named.items()}
            self.director.offer({name: slots for name, (_, slots) in named.items()})
            self._mishap = ""
        elif hosts.is_lasting and not self._destinations:
            self.abort(Failure(2, f"the host discovery script `{self._script}` {hosts.text}"))
        elif hosts.text != self._mishap:
            self._mishap = hosts.text
            outcome = "keeping the last hosts" if self._destinations else "no hosts yet"
            self.say(f"{outcome}: the host discovery script {hosts.text}")

    def advance(self) -> None:
        if self._paused_at is not None:
            return
        self.director.advance()
        if self.is_ending:
            return
        placements: dict[Worker, Placement] = {}
        busy = {worker.host for worker in self.director.roster.workers.values()}
        for host, site in list(self._sites.items()):
            if site.name not in busy:
                del self._host_named[self._sites.pop(host).name]
                self._stop(host, _LEFTOVER_SECONDS)
            while site.is_ready and site.unstarted:
                placements = placements or self.director.roster.expected_placements()
                worker = site.unstarted.pop(0)
                crowd = min(self.director.slots.capacity(site.name), self.director.roster.most)
                self._to_host(host, pack_fields(Kind.SPAWN, worker.number, crowd=crowd, **vars(placements[worker])))

    def from_launcher(self, frame: Frame) -> None:
        if frame.kind is Kind.STOP:
            self.director.is_ending = True
        elif frame.fields()["number"] == signal.SIGSTOP:
            self._paused_at = self._paused_at or time.monotonic()
        if self._paused_at and (frame.kind is Kind.STOP or frame.fields()["number"] == signal.SIGCONT):
            self._paused_seconds += time.monotonic() - self._paused_at
            self._paused_at = None
        for host in self._sites:
            self._to_host(host, pack(*frame))

    def from_agent(self, host: int, frame: Frame) -> None:
        site = self._sites.get(host)
        if frame.kind is Kind.READY and (site is None or self.is_ending):
            self._stop(host, 0.0)
        elif frame.kind is Kind.READY and site:
            site.is_ready = True
            self._to_host(host, pack(Kind.START))
        elif frame.kind is Kind.HUB:
            self.director.hear(frame.rank, frame.fields())
        elif frame.kind is Kind.FINISHED:
            self._survivors += [f"{pid}{f' on {site.name}' if site else ''}" for pid in frame.fields()["survivors"]]
            self.lose(host, lambda: Failure(1, f"the agent on {site and site.name} has ended."))
        else:
            self._report(pack(*frame))
            if frame.kind is Kind.EXITED:
                self.director.note_exit(Exit(**frame.fields()))

    def abort(self, failure: Failure) -> None:
        self.director.end(failure)

    def lose(self, host: int, explain: Callable[[], Failure]) -> None:
        if site := self._sites.pop(host, None):
            del self._host_named[site.name]
            if not self.is_ending:
                self.director.lose_host(site.name, explain())

    def finish(self) -> None:
        if self._failure is not None:
            self._report(pack_fields(Kind.ABORTED, **self._failure._asdict()))
        finishers = [worker.number for worker in self.director.finishers]
        self._report(pack_fields(Kind.FINISHED, survivors=self._survivors, workers=finishers))

    # The director's crew.

    def start(self, worker: Worker) -> None:
        if worker.host not in self._host_named:
            host = self._host_named[worker.host] = self._call(self._destinations[worker.host])
            self._sites[host] = _Site(worker.host)
        self._sites[self._host_named[worker.host]].unstarted.append(worker)

    def kill(self, worker: Worker) -> None:
        host = self._host_named[worker.host]
        if worker in self._sites[host].unstarted:
            self._sites[host].unstarted.remove(worker)
            self.director.note_exit(Exit(worker.number, -signal.SIGKILL))
        else:
            self._to_host(host, pack(Kind.DROP, worker.number))

    def send(self, worker: Worker, message: Message) -> None:
        if worker.host in self._host_named:
            self._to_host(self._host_named[worker.host], pack_fields(Kind.HUB, worker.number, **message))

    def say(self, text: str) -> None:
        self._report(pack_fields(Kind.NOTICE, text=text))

    def say_where(self, text: str, workers: Sequence[Worker]) -> None:
        self._explain([worker.number for worker in workers], lambda details: self.say(text + details))

    def end(self, failure: Failure | None) -> None:
        self._failure = failure
        for host in self._sites:
            self._stop(host, self._grace_seconds if failure else _LEFTOVER_SECONDS)

    def _stop(self, host: int, seconds: float) -> None:
        self._to_host(host, pack_fields(Kind.STOP, number=signal.SIGTERM, seconds=seconds))

    def _job_time(self) -> float:
        """It stands still under Ctrl-Z."""
        return (self._paused_at or time.monotonic()) - self._paused_seconds


def _name_apart(hosts: Sequence[tuple[Destination, int]]) -> dict[str, tuple[Destination, int]]:
    """Two ports of one name may lead to two machines."""
    named: dict[str, tuple[Destination, int]] = {}
    for destination, slots in hosts:
        name = name_of(destination)
        named[f"{name}:{destination.port}" if name in named else name] = (destination, slots)
    return named
