"""Keeps the ranks at the same place in the script, and notices when they are not.

Every collective follows a meeting, so the ranks cannot block in calls that don't match. Rank 0 holds the whole state of
the script between two meetings. So whatever goes wrong, it can go on alone, and the result stays right.
"""

import collections
import contextlib
import enum
import gc
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from halay._api.objects import allgather_object
from halay._auto.ledger import ledger
from halay._config import Patience
from halay._errors import HorovodInternalError
from halay._runtime import current, lifecycle
from halay._runtime.session import GLOBAL_ID
from halay._transport.interface import Cause

END = "the end of the script"


class _Urgency(enum.IntEnum):
    """Of ranks at different places, those with the lowest number go on, and the others wait where they are."""

    GIVING_UP = 0
    FOLLOWING_UP = 1
    MINOR = 2
    OPTIONAL = 3
    REQUIRED = 4


class _Post(NamedTuple):
    place: str
    urgency: int
    note: Any


class Lockstep:
    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self.is_alone = True
        # If rank 0 cannot go on without the others: what to tell the user after the cause.
        self.why_not_alone = ""
        self._when_alone: list[Callable[[], None]] = []
        self._when_leaving: list[Callable[[], None]] = []
        self._thread = threading.get_ident()
        self._depth = 0
        self._is_collecting = False
        # It gets the first note of every follow-up, whether this rank takes part or not.
        self.overhear: Callable[[Any], None] = lambda note: None
        self.meetings = 0  # Those that every rank had to attend.
        # What rank 0 has followed up with since the last of them, at places that this rank may yet reach.
        self.missed: dict[str, collections.deque[Any]] = {}

    def begin(self) -> None:
        placement = current.require_session().placement
        self.rank, self.size = placement.rank, placement.size
        self.is_alone = self.size == 1
        gc.callbacks.append(self._note_collection)

    def begin_as_worker(self, rank: int, size: int) -> None:
        """In a process that `rank` has spawned. It never meets."""
        self.rank, self.size, self.is_alone, self._depth = rank, size, False, 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def can_meet(self) -> bool:
        """Only the script's main thread does the same things in the same order on every rank."""
        is_apart = self.is_alone or self._depth or self._is_collecting or current.is_forked
        return not is_apart and threading.get_ident() == self._thread

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """In here the ranks do different things, or are between the collectives of one call. So they don't meet."""
        step = threading.get_ident() == self._thread
        self._depth += step
        try:
            yield
        finally:
            self._depth -= step

    def meet(self, place: str, note: Any = None) -> list[Any] | None:
        """Every rank's note, once all are at `place`, which completes "rank 1 has reached ...".

        If a rank is elsewhere, the job is disbanded and rank 0 gets None.
        """
        try:
            posts = self._await_turn(_Post(place, _Urgency.REQUIRED.value, note))
        except HorovodInternalError:
            if (current.require_session().fault() or [None])[0] != Cause.INTERRUPTED:
                raise
            self.disband("the script was interrupted")  # Many catch Ctrl-C, and then evaluate and save.
            return None
        self.meetings += 1
        self.missed.clear()
        if self.is_alone:
            return None
        stray = next((rank for rank, post in enumerate(posts) if post.place != posts[0].place), None)
        if stray is None:
            return [post.note for post in posts]
        if posts[0].place == END:
            self.disband()
        elif posts[stray].place == END and posts[stray].note:
            self.disband(f"rank {stray} has failed with {posts[stray].note}")
        else:
            self.disband(
                f"rank 0 has reached {posts[0].place}, but rank {stray} has reached {posts[stray].place}. The script "
                "may depend on the clock, or on something else that differs between processes"
            )
        return None

    def meet_if_there(self, place: str, note: Any = None, is_minor: bool = False) -> dict[int, Any]:
        """For what only some ranks may do, such as a save by the clock: the notes of those at `place`, by rank.

        The others stand still until these have reached their next meeting. A rank gives up waiting for rank 0 only when
        that is at a meeting that all must attend, so it cannot overtake. The exception is a minor place, such as a line
        of a log, for which it would be a pity to let rank 0 run ahead.
        """
        return self._notes_at(_Post(place, (_Urgency.MINOR if is_minor else _Urgency.OPTIONAL).value, note))

    def follow_up(self, place: str, note: Any = None) -> dict[int, Any]:
        """The ranks that have just met at `place` meet again. One of them may take hours to come."""
        return self._notes_at(_Post(place, _Urgency.FOLLOWING_UP.value, note))

    def give_up(self, reason: str) -> None:
        """`disband` for a rank that knows of a reason which the others don't. They hear it at their next meeting."""
        self._await_turn(_Post(reason, _Urgency.GIVING_UP.value, None))

    def when_alone(self, callback: Callable[[], None]) -> None:
        self._when_alone.append(callback)

    def when_leaving(self, callback: Callable[[], None]) -> None:
        """For the ranks other than 0, which run no exit handlers."""
        self._when_leaving.append(callback)

    def disband(self, reason: str = "") -> None:
        """On every rank, after the same meeting. It returns only on rank 0, which is alone from then on."""
        if reason and self.why_not_alone:
            raise RuntimeError(f"{reason}. {self.why_not_alone}")
        if reason:
            ledger.note_alone(reason)
        ledger.stop_clock()
        self.is_alone = True
        lifecycle.shutdown()
        if not self.is_leader:
            for callback in self._when_leaving:
                with contextlib.suppress(Exception):
                    callback()
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            os._exit(0)  # The rest of the script, its `finally` blocks included, is rank 0's.
        for callback in self._when_alone:
            callback()

    def _notes_at(self, own: _Post) -> dict[int, Any]:
        """A job that has lost a rank may still be saving its work, as after Ctrl-C. The next `meet` deals with it."""
        with contextlib.suppress(HorovodInternalError):
            if current.session is not None:
                return {rank: post.note for rank, post in enumerate(self._await_turn(own)) if post[:2] == own[:2]}
        return {self.rank: own.note}

    def _note_collection(self, phase: str, _: object) -> None:
        """The garbage collector runs finalizers at a different moment on each rank."""
        if threading.get_ident() == self._thread:
            self._is_collecting = phase == "start"

    def _await_turn(self, own: _Post) -> list[_Post]:
        if self.is_alone:
            return [own]
        posts = self._exchange(own, is_patient=own.urgency == _Urgency.FOLLOWING_UP)
        while True:
            first = min(posts, key=lambda post: post.urgency)
            if first.urgency == _Urgency.GIVING_UP:
                self.disband(first.place)
                return [own]
            if first.urgency == _Urgency.FOLLOWING_UP:
                self.overhear(first.note)
            if first.urgency == _Urgency.REQUIRED or first[:2] == own[:2]:
                return posts
            if posts[0].urgency == _Urgency.FOLLOWING_UP and own.urgency != _Urgency.REQUIRED:
                self.missed.setdefault(posts[0].place, collections.deque()).append(posts[0].note)
            posts = self._exchange(own, is_patient=True)

    def _exchange(self, post: _Post, is_patient: bool) -> list[_Post]:
        """A wait for a download or for the keyboard is no stall. A dead rank still ends it."""
        stalls = current.require_session().engines[GLOBAL_ID].stalls
        patience = stalls.patience
        try:
            if is_patient:
                stalls.patience = Patience(math.inf)
            with self.apart():
                return [_Post(*each) for each in allgather_object(tuple(post))]
        finally:
            stalls.patience = patience


lockstep = Lockstep()
