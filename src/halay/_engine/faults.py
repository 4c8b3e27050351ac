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
        warn_after, fail_after = self._patience.warn_after, self._patience.fail_after
        now = time.monotonic()
        if waited < fail_after and min(waited, now - self._last_warning) < warn_after:
            return
        missing = find_missing()
        if not missing:
            return
        text = (
            f"{call}: rank {self._members.ranks[self._me]} has waited {waited:.0f} s for "
            f"{self._members.describe(missing)}. Every rank must make the same calls, under the same names."
        )
        if waited >= fail_after:
            raise StallError(f"{text} The limit is set by --stall-check-shutdown-time-seconds.")
        self._last_warning = now
        notice(text)
