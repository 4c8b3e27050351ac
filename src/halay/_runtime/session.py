"""What exists between init() and shutdown()."""

import functools
import itertools

from halay._config import Settings, usable_cores
from halay._control.client import meet, report_loss
from halay._engine.engine import Engine
from halay._plan.members import Members
from halay._request import Kind, Request, Signature
from halay._transport import shared_memory
from halay._transport.interface import Cause, OnWait, Transport

GLOBAL_ID = 0


class Session:
    def __init__(self, settings: Settings) -> None:
        shared_memory.select_kernels(settings.kernels)
        self.placement = settings.placement
        self._settings = settings
        self._is_crowded = self.placement.local_size > usable_cores()
        # Every process set by its id, and an engine for each that holds this rank.
        self.ranks: dict[int, tuple[int, ...]] = {}
        self.engines: dict[int, Engine] = {}
        self.add(tuple(range(self.placement.size)), "init()")

    def agree(self, call: str, note: str) -> None:
        """Raise on every rank unless all are making this call with the same note."""
        self.engines[GLOBAL_ID].run(Request(Signature(Kind.AGREEMENT, note=note), call))

    def find(self, ranks: tuple[int, ...]) -> int | None:
        return next((set_id for set_id, known in self.ranks.items() if known == ranks), None)

    def add(self, ranks: tuple[int, ...], call: str) -> int:
        """Every rank adds the same sets in the same order, and so gives them the same ids."""
        set_id = next(number for number in itertools.count(GLOBAL_ID) if number not in self.ranks)
        if self.placement.rank in ranks:
            me = ranks.index(self.placement.rank)
            self.engines[set_id] = Engine(
                Members(ranks, (self.placement.hostname,) * len(ranks)),
                me,
                functools.partial(self._connect, ranks, me, call),
                self._settings.stall,
                functools.partial(report_loss, self._settings),
            )
        self.ranks[set_id] = ranks
        return set_id

    def remove(self, set_id: int, cause: Cause = Cause.SHUT_DOWN) -> None:
        del self.ranks[set_id]
        if engine := self.engines.pop(set_id, None):
            engine.close(cause)

    def close(self, cause: Cause) -> None:
        for set_id in list(self.ranks):
            self.remove(set_id, cause)

    def _connect(self, ranks: tuple[int, ...], me: int, call: str, on_wait: OnWait) -> Transport:
        transport = None
        try:
            with meet(self._settings, ranks, call) as memory:
                transport = shared_memory.attach(memory, me, len(ranks), self._is_crowded, on_wait)
        except BaseException:
            if transport is not None:
                transport.close()
            raise
        return transport
