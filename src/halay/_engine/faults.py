"""Words what went wrong in a wait: a lost peer, or a peer that is late."""

import time
from collections.abc import Callable

from halay._config import Patience
from halay._errors import HorovodInternalError, notice
from halay._plan.members import Members
from halay._transport.interface import Cause

_WHAT_HAPPENED = {
    Cause.DIED: "died",
    Cause.EXITED: "exited",
    Cause.SHUT_DOWN: "called shutdown() or removed the process set",
    Cause.INTERRUPTED: "was interrupted inside a collective",
    Cause.FAILED: "failed inside a collective",
    Cause.STALLED: "reached the stall time limit",
    Cause.UNREACHABLE: "could no longer be reached over the network",
}


def describe_fault(call: str, cause: Cause, culprit: int, members: Members, me: int) -> str:
    who = f"{members.describe([culprit])} {_WHAT_HAPPENED[cause]}"
    if culprit == me:
        return f"{call}: {who}, so this call cannot finish. To go on, call shutdown() and init() on every rank."
    return f"{call}: {who} while rank {members.ranks[me]} waited for it"


class StallError(HorovodInternalError):
    """A wait outlasted the stall time limit."""


class StallWatch:
    def __init__(self, patience: Patience, members: Members, me: int) -> None:
        self._patience = patience
        self._members = members
        self._me = me
        self._last_warning = -float("inf")

    def check(self, call: str, waited: float, find_missing: Callable[[], list[int]]) -> None:
        if self._is_due(waited) and (missing := find_missing()):
            advice = "Every rank must make the same calls, under the same names."
            self._report(call, waited, f"{self._members.describe(missing)}. {advice}")

    def check_turn(self, call: str, waited: float, call_ahead: str) -> None:
        if self._is_due(waited):
            advice = "On a device, every rank must call its process sets in the same order."
            self._report(call, waited, f"its earlier {call_ahead} to start. {advice}")

    def _is_due(self, waited: float) -> bool:
        since_warning = time.monotonic() - self._last_warning
        return waited >= self._patience.fail_after or min(waited, since_warning) >= self._patience.warn_after

    def _report(self, call: str, waited: float, awaited: str) -> None:
        text = f"{call}: rank {self._members.ranks[self._me]} has waited {waited:.0f} s for {awaited}"
        if waited >= self._patience.fail_after:
            raise StallError(f"{text} The limit is set by --stall-check-shutdown-time-seconds.")
        self._last_warning = time.monotonic()
        notice(text)
