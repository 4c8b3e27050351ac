"""Joins a session to the diagnosis: where this rank answers, what it says, and whom it asks in a stall."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence

from halay._config import Launcher, Settings, read_settings
from halay._diagnosis.account import Call
from halay._diagnosis.consult import consult
from halay._diagnosis.presence import presence
from halay._diagnosis.report import Diagnosis
from halay._diagnosis.sockets import Address, job_name
from halay._engine.engine import Engine
from halay._errors import list_ranks
from halay._runtime.meeting.arrival import Arrival, job_key
from halay._transport.interface import Cause, Transport

_NAMED_CHARACTERS = 60
_ALARM_SECONDS = 0.5


class Register:
    """This process's engines, for a timeline that may start at any time."""

    def __init__(self) -> None:
        self.engines: dict[Engine, str] = {}  # With the names of their sets.
        self.on_change: Callable[[], object] = bool
        self.wants_timeline = False  # An earlier generation of this elastic job had one.

    def add(self, engine: Engine, name: str) -> None:
        self.engines[engine] = name
        self.on_change()

    def remove(self, engine: Engine) -> None:
        """Once it is closed, so that the failures of its calls are recorded."""
        if self.engines.pop(engine, None):
            self.on_change()

    def has_timeline(self, settings: Settings) -> bool:
        """Only rank 0's answer counts, as mpirun may not pass the variable on."""
        return self.wants_timeline or bool(settings.timing.timeline)


register = Register()
os.register_at_fork(after_in_child=register.engines.clear)


def appear_on_import() -> None:
    """So that a rank which is slow to call init() can say where it is."""
    with contextlib.suppress(ValueError):  # init() reports bad settings.
        settings = read_settings()
        # Nobody waits for a lone rank, and each child that it spawns would pass for a job.
        if (settings.launcher is Launcher.HALAY or settings.placement.size > 1) and (key := _key_of(settings)):
            presence.appear(Address(job_name(key), _number_of(settings)), settings.placement.hostname)


def appear(settings: Settings, arrival: Arrival | None = None) -> None:
    """In init(). Some jobs have nothing in common that could name them until their ranks have arrived."""
    key, number = _key_of(settings), _number_of(settings)
    if not key and arrival and arrival.placement.size > 1:
        key, number = arrival.settings.secret, arrival.placement.rank
    for is_heir in (False, True) if key else ():
        presence.appear(Address(job_name(key), number, is_heir), settings.placement.hostname)


def _key_of(settings: Settings) -> str:
    if settings.launcher is Launcher.HALAY:
        return settings.rendezvous or ""
    key = job_key(settings)
    # Two jobs of one rank may well have the same MASTER_PORT, as neither opens it.
    return f"{key}/{os.getpid()}" if key and settings.placement.size == 1 else key


def _number_of(settings: Settings) -> int:
    return settings.placement.rank if settings.worker is None else settings.worker


class Attendance:
    """The `Subject` of this rank's presence."""

    def __init__(self, arrival: Arrival, engines: Mapping[int, Engine], name: str = "") -> None:
        """`name` is what reports call the set of all its ranks, if that is not the global process set."""
        # By rank, the number under which each answers. None for one that does not.
        self.numbers: Sequence[int | None] = arrival.known_as
        self._arrival, self._engines, self._name = arrival, engines, name
        self._transports: dict[tuple[int, ...], Transport] = {}  # By their ranks, from when they begin to connect.
        self._waited, self._calls = 0.0, 0  # In sets that have been removed.

    def note_transport(self, transport: Transport, ranks: tuple[int, ...]) -> None:
        self._transports[ranks] = transport

    def note_engine(self, set_id: int, engine: Engine) -> None:
        members, me = engine.members.ranks, engine.members.ranks[engine.me]

        def ask(call: str, suspects: list[int]) -> Diagnosis | None:
            ranks = {number: rank for rank in members if (number := self.numbers[rank]) is not None}
            diagnosis = consult(Call(call, self._name_set(set_id, members)), me, ranks, suspects, engine.fault)
            # Ranks whose call has just failed seem to be missing, and the news from another host takes a moment.
            if engine.members.spans_hosts and not set(diagnosis.missing) <= set(suspects):
                time.sleep(_ALARM_SECONDS)
            return None if engine.fault() else diagnosis

        def ask_peers(call: str, peers: list[int], is_done: Callable[[], bool]) -> Diagnosis:
            ranks = {number: rank for rank in (me, *peers) if (number := self.numbers[rank]) is not None}
            return consult(Call(call, self._name_set(set_id, members)), me, ranks, peers, is_done)

        if not self._arrival.is_aside:
            engine.stalls.consult, engine.stalls.consult_peers = ask, ask_peers
            register.add(engine, self._name_set(set_id, members))

    def begin_timing(self, engine: Engine, launched: Settings, call: str, has_timeline: bool) -> None:
        """`has_timeline` must be the same on every member of the engine."""
        if (has_timeline or launched.timing.profiles) and not self._arrival.is_aside:
            from halay._runtime import timing

            timing.attend(engine, launched, self._arrival.settings.secret, call, has_timeline)

    def note_removal(self, engine: Engine) -> None:
        self._transports.pop(engine.members.ranks, None)
        self._waited += engine.stopwatch.seconds()
        self._calls += engine.calls

    def open_calls(self) -> list[Call]:
        engines = list(self._engines.items())
        return [
            call for set_id, each in engines for call in each.open_calls(self._name_set(set_id, each.members.ranks))
        ]

    def seconds_waited(self) -> float:
        return self._waited + sum(engine.stopwatch.seconds() for engine in list(self._engines.values()))

    def calls_made(self) -> int:
        return self._calls + sum(engine.calls for engine in list(self._engines.values()))

    def abort_for_frozen(self, number: int) -> None:
        if number in self.numbers:
            self.abort_for_frozen_rank(self.numbers.index(number))

    def abort_for_frozen_rank(self, rank: int) -> None:
        for ranks, transport in list(self._transports.items()):
            if rank in ranks:
                transport.abort(Cause.FROZEN, ranks.index(rank))
        for engine in list(self._engines.values()):  # Messages outlast a transport that a third rank's exit has ended.
            if rank in engine.members.ranks:
                engine.courier.abort(Cause.FROZEN, engine.members.ranks.index(rank))

    def _name_set(self, set_id: int, ranks: Sequence[int]) -> str:
        return f"process set {set_id} ({list_briefly(ranks)})" if set_id else self._name or "the global process set"


def list_briefly(ranks: Sequence[int]) -> str:
    members = list_ranks(sorted(ranks))
    return members if len(members) <= _NAMED_CHARACTERS else f"{len(ranks)} ranks"
