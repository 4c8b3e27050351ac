"""Lets one thread at a time drive a process set, while others sleep.

It uses no lock. An interrupt can strike between any two calls, and a signal handler can call shutdown() there, so
a lock could be left held. Each change here is one atomic operation on a built-in container.
"""

import contextlib
import threading
from collections.abc import Iterator
from queue import SimpleQueue
from typing import TypeAlias

from halay._request import Label, Signature

# A thread's id, and its call if that takes the direct path. Claims are told apart by identity.
Claim: TypeAlias = tuple[int, Signature | None, Label | None]


class Bells:
    """Threads that sleep until something may have changed."""

    def __init__(self) -> None:
        self.bells: set[SimpleQueue[None]] = set()

    @contextlib.contextmanager
    def bell(self) -> Iterator[SimpleQueue[None]]:
        """A queue to sleep on. It gets every `ring` from now on, so none is lost between a look and a sleep."""
        bell: SimpleQueue[None] = SimpleQueue()
        try:
            self.bells.add(bell)
            yield bell
        finally:
            self.bells.discard(bell)

    def ring(self) -> None:
        for bell in tuple(self.bells):
            if bell.empty():
                bell.put(None)


class Wheel(Bells):
    def __init__(self) -> None:
        super().__init__()
        # Take the wheel with `holder.setdefault(0, claim) is claim`, and let go with `del holder[0]`. Those are
        # written out where they are used, because entering a function is a point at which an interrupt strikes.
        self.holder: dict[int, Claim] = {}

    def is_held_by_this_thread(self) -> bool:
        return self.holder.get(0, (None,))[0] == threading.get_ident()
