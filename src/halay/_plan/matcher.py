"""Pairs up the members' requests, whatever their order."""

import enum
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from halay._plan.members import Members
from halay._plan.mismatch import describe_deadlock, find_mismatch
from halay._plan.posts import Announcement, Key, Stance
from halay._request import Kind, Payloads, Signature, pack_counts

# One call, as far as it is known: each member's announcement of it.
_Call = dict[int, Announcement]


class Verdict(enum.Enum):
    RUN = enum.auto()
    MISMATCH = enum.auto()
    WITHDRAWN = enum.auto()


class Match(NamedTuple):
    """A call that is decided. It concerns the members that have a payload."""

    verdict: Verdict
    key: Key
    signature: Signature
    payloads: Payloads
    error: str = ""
    # Where every member's numbering of unnamed calls goes on, if they may have drifted apart.
    next_number: int | None = None


class Matcher:
    """Every member feeds its own matcher the same rounds, and so gets the same matches in the same order."""

    def __init__(self, members: Members) -> None:
        self._members = members
        # A member's n-th open request under a key pairs with the n-th of each other member.
        self._open: dict[Key, list[_Call]] = {}
        # Calls that one round decides run in the order in which they were opened, so that ranks which submit in one
        # order run in that order too.
        self._age: dict[Key, int] = {}
        self._ages = itertools.count()
        self._joined: _Call = {}
        self._waiting = [0] * len(members)
        self._round = 0

    def advance(self, posts: Sequence[Sequence[Announcement]]) -> list[Match]:
        """Take one round's posts, in member order."""
        self._round += 1
        touched: dict[Key, None] = {}
        for member, post in enumerate(posts):
            for announcement in post:
                self._waiting[member] += announcement.stance is not Stance.CONTINUES
                if announcement.signature.kind is Kind.JOIN:
                    # Hosts' clocks differ, so they only decide between members that join in one round.
                    self._joined[member] = announcement._replace(
                        payload=pack_counts([self._round]) + announcement.payload
                    )
                    touched.update(dict.fromkeys(self._open))
                else:
                    self._add(member, announcement)
                    touched[announcement.key] = None
        matches = [match for key in sorted(touched, key=self._age.__getitem__) for match in self._settle(key)]
        if len(self._joined) == len(self._members):
            matches.append(self._close(self._joined, Verdict.RUN)._replace(next_number=1))
            self._joined = {}
        if all(self._waiting):
            matches += self._withdraw() or self._break_deadlock()
        return matches

    def missing(self, key: Key) -> list[int]:
        """The members that the oldest open call under `key` still needs."""
        present = self._open[key][0] if key in self._open else {}
        return [m for m in range(len(self._members)) if m not in present and m not in self._joined]

    def _add(self, member: int, announcement: Announcement) -> None:
        calls = self._open.setdefault(announcement.key, [])
        if not calls:
            self._age[announcement.key] = next(self._ages)
        for call in calls:
            if member not in call:
                call[member] = announcement
                return
        calls.append({member: announcement})

    def _settle(self, key: Key) -> list[Match]:
        matches = []
        while key in self._open and not self.missing(key):
            call = self._take(key)
            error = find_mismatch(call, self._members)
            matches.append(self._close(call, Verdict.MISMATCH if error else Verdict.RUN, error or ""))
        return matches

    def _withdraw(self) -> list[Match]:
        return [self._close(call, Verdict.WITHDRAWN) for call in self._extract(self._open_with(Stance.YIELDS))]

    def _break_deadlock(self) -> list[Match]:
        stuck = self._open_with(Stance.WAITS_ALONE)
        waits = {member: entry for call in stuck.values() for member, entry in call.items()}
        joined = {member for member, entry in self._joined.items() if entry.stance is Stance.WAITS_ALONE}
        if len(waits.keys() | joined) < len(self._members):
            return []
        error = describe_deadlock(waits, self._members)
        next_number = max((key + 1 for key in self._open if isinstance(key, int)), default=None)
        return [
            self._close(call, Verdict.MISMATCH, error)._replace(next_number=next_number)
            for call in self._extract(stuck)
        ]

    def _open_with(self, stance: Stance) -> dict[Key, _Call]:
        found = {
            key: {member: entry for member, entry in calls[0].items() if entry.stance is stance}
            for key, calls in self._open.items()
            if len(calls) == 1
        }
        return {key: call for key, call in found.items() if call}

    def _extract(self, parts: dict[Key, _Call]) -> list[_Call]:
        for key, part in parts.items():
            for member in part:
                del self._open[key][0][member]
            if not self._open[key][0]:
                self._take(key)
        return list(parts.values())

    def _take(self, key: Key) -> _Call:
        call = self._open[key].pop(0)
        if not self._open[key]:
            del self._open[key], self._age[key]
        return call

    def _close(self, call: _Call, verdict: Verdict, error: str = "") -> Match:
        payloads: list[bytes | None] = [None] * len(self._members)
        for member, announcement in call.items():
            self._waiting[member] -= announcement.stance is not Stance.CONTINUES
            payloads[member] = announcement.payload
        first = call[min(call)]
        return Match(verdict, first.key, first.signature, payloads, error)
