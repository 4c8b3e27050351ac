"""Warns of a wait that has lasted too long, and ends it at the time limit."""

import math
import time
from collections.abc import Callable

from halay._config import Patience
from halay._diagnosis.report import Diagnosis
from halay._engine.faults import StallError
from halay._errors import notice
from halay._plan.members import Members

# A wait that has not been checked for this long is over.
_FRESH_SECONDS = 1.0


class StallWatch:
    def __init__(self, patience: Patience, members: Members, me: int) -> None:
        self.patience = patience
        self._members = members
        self._me = me
        self._last_warning = -math.inf
        # The session sets it. It gets the call and the ranks that it seems to wait for, and gives None if the process
        # set has ended meanwhile.
        self.consult: Callable[[str, list[int]], Diagnosis | None] = lambda call, suspects: Diagnosis()
        # The same for a send or a receive, and its peers. The last argument says that it has ended meanwhile.
        self.consult_peers: Callable[[str, list[int], Callable[[], bool]], Diagnosis] = lambda *_: Diagnosis()
        # The call that this member would warn of, whom it waits for, and until when that is news.
        self._overdue = self._overdue_delivery = ("", "", 0.0)

    def check(self, call: str, waited: float, find_missing: Callable[[], list[int]]) -> None:
        if not (self.patience.is_warning_near(waited) or self._is_due(waited)) or not (missing := find_missing()):
            return
        try:
            self._overdue = (call, self._members.describe(missing), math.inf)
            if self._is_due(waited):
                self._diagnose(call, waited, missing, find_missing)
        finally:
            self._overdue = (*self._overdue[:2], time.monotonic() + _FRESH_SECONDS)

    def check_turn(self, call: str, waited: float, call_ahead: str) -> None:
        if self._is_due(waited):
            advice = "On a device, every rank must call its process sets in the same order."
            self._report(call, waited, f"its earlier {call_ahead} to start. {advice}", Diagnosis())

    def check_delivery(
        self, call: str, is_send: bool, waited: float, peers: list[int], tags: list[int], is_done: Callable[[], bool]
    ) -> None:
        """`tags` are those of the peers' messages that no receive has asked for."""
        if not (self.patience.is_warning_near(waited) or self._is_due(waited)):
            return
        who = self._members.describe(peers)
        try:
            self._overdue_delivery = (call, who, math.inf)
            if self._is_due(waited):
                diagnosis = self.consult_peers(call, [self._members.ranks[peer] for peer in peers], is_done)
                advice = "to receive it. Every send needs a recv" if is_send else "to send. Every recv needs a send"
                others = f" Messages with other tags have come: {', '.join(map(str, tags[:8]))}." if tags else ""
                if not is_done():
                    self._report(call, waited, f"{who} {advice} with the same tag.{others}", diagnosis)
        finally:
            self._overdue_delivery = (call, who, time.monotonic() + _FRESH_SECONDS)

    def overdue_for(self, call: str) -> str:
        """For any thread: whom the call waits for, if it has waited long enough for a warning."""
        now, entries = time.monotonic(), (self._overdue, self._overdue_delivery)
        return next((missing for overdue, missing, until in entries if call == overdue and now < until), "")

    def _is_due(self, waited: float) -> bool:
        since_warning = time.monotonic() - self._last_warning
        return waited >= self.patience.fail_after or min(waited, since_warning) >= self.patience.warn_after

    def _diagnose(self, call: str, waited: float, missing: list[int], find_missing: Callable[[], list[int]]) -> None:
        ranks = self._members.ranks
        diagnosis = self.consult(call, [ranks[member] for member in missing])
        if diagnosis is not None and find_missing():  # They may have come meanwhile.
            named = set(diagnosis.missing)
            who = self._members.describe([member for member, rank in enumerate(ranks) if rank in named] or missing)
            self._report(call, waited, f"{who}. {self._members.wording.same_calls}", diagnosis)

    def _report(self, call: str, waited: float, awaited: str, diagnosis: Diagnosis) -> None:
        text = f"{call}: rank {self._members.ranks[self._me]} has waited {waited:.0f} s for {awaited}"
        if waited >= self.patience.fail_after:
            raise StallError(f"{text} {self._members.wording.time_limit}{diagnosis.details}")
        self._last_warning = time.monotonic()
        if diagnosis.is_speaker:
            notice(text + diagnosis.details)
