"""Keeps the ranks at the same place in the script, and notices when they are not.

Every collective follows a meeting, so the ranks cannot block in calls that don't match. Rank 0 holds the whole state of
the script between two meetings. So whatever goes wrong, it can go on alone, and the result stays right.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from halay._api.objects import allgather_object
from halay._auto.ledger import ledger
from halay._runtime import current, lifecycle

END = "the end of the script"


class _Post(NamedTuple):
    place: str
    is_optional: bool
    note: Any


class Lockstep:
    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self.is_alone = True
        # If rank 0 cannot go on without the others: what to tell the user after the cause.
        self.why_not_alone = ""
        self._when_alone: list[Callable[[], None]] = []
        self._thread = threading.get_ident()
        self._depth = 0

    def begin(self) -> None:
        placement = current.require_session().placement
        self.rank, self.size = placement.rank, placement.size
        self.is_alone = self.size == 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def can_meet(self) -> bool:
        """Only the script's main thread does the same things in the same order on every rank."""
        return not (self.is_alone or self._depth or current.is_forked) and threading.get_ident() == self._thread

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
        posts = self._exchange(own := _Post(place, False, note))
        while any(post.is_optional for post in posts):
            posts = self._exchange(own)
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

    def meet_if_there(self, place: str, note: Any = None) -> dict[int, Any]:
        """For what only some ranks may do, such as a save by the clock: the notes of those at `place`, by rank.

        It returns when each other rank has reached its next meeting of any kind.
        """
        posts = self._exchange(_Post(place, True, note))
        return {rank: post.note for rank, post in enumerate(posts) if post.place == place}

    def when_alone(self, callback: Callable[[], None]) -> None:
        self._when_alone.append(callback)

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
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            os._exit(0)  # The rest of the script, its `finally` blocks included, is rank 0's.
        for callback in self._when_alone:
            callback()

    def _exchange(self, post: _Post) -> list[_Post]:
        with self.apart():
            return [_Post(*each) for each in allgather_object(tuple(post))]


lockstep = Lockstep()
