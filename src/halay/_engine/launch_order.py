"""Makes all ranks launch their calls on devices in one order, across process sets.

Ranks that launch two sets' collectives in different orders deadlock inside NCCL. Within a set, the rounds give the
order. Between sets, a call is not announced until this rank's earlier calls on other sets are launched. Then nothing
can be agreed out of turn, and ranks that do differ wait on the host, where a warning can name their calls.
"""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from halay._engine.stalls import StallWatch
from halay._errors import list_ranks
from halay._plan.members import describe_call
from halay._request import Label, Signature
from halay._transport.interface import Transport

_TICK_SECONDS = 0.1


@dataclass(eq=False)
class Turn:
    process_set: object
    # For messages.
    call: str
    # Announces an asynchronous call.
    on_due: Callable[[], None] | None = None
    is_due: threading.Event = field(default_factory=threading.Event)


class LaunchOrder:
    def __init__(self) -> None:
        # Re-entrant, as a signal handler may call shutdown() at any point.
        self._lock = threading.RLock()
        self._turns: dict[Turn, None] = {}
        self._held: dict[Turn, None] = {}

    def enter(self, turn: Turn) -> None:
        with self._lock:
            is_held = self.ahead_of(turn) is not None
            self._turns[turn] = self._held[turn] = None
            if not is_held:
                self.release(turn)

    def leave(self, turn: Turn) -> None:
        """The call is launched, or never will be."""
        with self._lock:
            self._turns.pop(turn, None)
            self._held.pop(turn, None)
            for held in list(self._held):
                if self.ahead_of(held) is not None:
                    break
                self.release(held)

    def release(self, turn: Turn) -> None:
        with self._lock:
            if turn in self._held:
                if turn.on_due is not None:
                    turn.on_due()
                self._held.pop(turn, None)
                turn.is_due.set()

    def ahead_of(self, turn: Turn) -> Turn | None:
        """The oldest call that holds this one up."""
        for earlier in list(self._turns):
            if earlier is turn:
                break
            if earlier.process_set is not turn.process_set:
                return earlier
        return None

    def holds_any(self) -> bool:
        return bool(self._held)


launch_order = LaunchOrder()


class Turns:
    """One process set's places in the launch order."""

    def __init__(self, transport: Transport, stalls: StallWatch, ranks: Sequence[int]) -> None:
        self._transport = transport
        self._stalls = stalls
        self._ranks = list_ranks(list(ranks))

    def make(self, signature: Signature, label: Label | None, on_due: Callable[[], None] | None = None) -> Turn:
        return Turn(self, f"{describe_call(signature, label)} of {self._ranks}", on_due)

    def take(self, signature: Signature, label: Label | None) -> Turn:
        """Block until a new turn is due. The caller must `leave` it."""
        turn = self.make(signature, label)
        try:
            launch_order.enter(turn)
            self.wait_for(turn)
        except BaseException:
            launch_order.leave(turn)
            raise
        return turn

    def wait_for(self, turn: Turn) -> None:
        began = time.monotonic()
        while not turn.is_due.wait(_TICK_SECONDS):
            if self._transport.fault() is not None:
                launch_order.release(turn)  # It will fail, and launch nothing.
            elif (ahead := launch_order.ahead_of(turn)) is not None:
                self._stalls.check_turn(turn.call, time.monotonic() - began, ahead.call)
