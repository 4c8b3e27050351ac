"""Joins a session to the diagnosis: what this rank says of its calls, and whom it asks in a stall."""

import time
from collections.abc import Callable, Mapping, Sequence

from halay._config import Settings
from halay._diagnosis.account import OpenCall
from halay._diagnosis.consult import consult
from halay._diagnosis.report import Diagnosis
from halay._engine.engine import Engine
from halay._errors import list_ranks
from halay._runtime.meeting.arrival import Arrival
from halay._runtime.register import register
from halay._transport.interface import Cause, Transport

_NAMED_CHARACTERS = 60
_ALARM_SECONDS = 0.5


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
            diagnosis = consult(OpenCall(call, self._name_set(set_id, members)), me, ranks, suspects, engine.fault)
            # Ranks whose call has just failed seem to be missing, and the news from another host takes a moment.
            if engine.members.spans_hosts and not set(diagnosis.missing) <= set(suspects):
                time.sleep(_ALARM_SECONDS)
            return None if engine.fault() else diagnosis

        def ask_peers(call: str, peers: list[int], is_done: Callable[[], bool]) -> Diagnosis:
            ranks = {number: rank for rank in (me, *peers) if (number := self.numbers[rank]) is not None}
            return consult(OpenCall(call, self._name_set(set_id, members)), me, ranks, peers, is_done)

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

    def open_calls(self) -> list[OpenCall]:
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
