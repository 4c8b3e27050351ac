"""Pairs messages with receives, by tag and in order. No I/O happens here."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from halay._engine.messages.delivery import Delivery

# What a held message costs in memory besides its body.
_BYTES_BESIDES = 512


class Held(NamedTuple):
    """A message that was copied before any receive wanted it."""

    member: int
    elements: int
    dtype: bytes
    data: np.ndarray


class Unmatched:
    def __init__(self, on_chosen: Callable[[int], None]) -> None:
        """`on_chosen` gets the member whose message a receive from any member has claimed."""
        self._on_chosen = on_chosen
        self._posted: dict[int, list[Delivery]] = {}  # Receives without a message, by tag.
        self._held: dict[int, list[Held]] = {}  # By tag.
        self.held_bytes = 0

    def post(self, receive: Delivery) -> Held | None:
        """Its message, if that is held. Otherwise the receive waits for a `claim`."""
        for index, held in enumerate(self._held.get(receive.tag, ())):
            if receive.member in (None, held.member):
                _remove(self._held, receive.tag, index)
                self.held_bytes -= len(held.data) + _BYTES_BESIDES
                return held
        self._posted.setdefault(receive.tag, []).append(receive)
        return None

    def claim(self, member: int, tag: int) -> Delivery | None:
        """The oldest receive that wants this message."""
        for index, receive in enumerate(self._posted.get(tag, ())):
            if receive.member is None:
                receive.member = member
                self._on_chosen(member)
            if receive.member == member:
                _remove(self._posted, tag, index)
                return receive
        return None

    def hold(self, held: Held, tag: int) -> None:
        self._held.setdefault(tag, []).append(held)
        self.held_bytes += len(held.data) + _BYTES_BESIDES

    def withdraw(self, delivery: Delivery) -> None:
        if delivery in (posted := self._posted.get(delivery.tag, [])):
            _remove(self._posted, delivery.tag, posted.index(delivery))

    def drop_held(self) -> None:
        self._held = {}

    def expects(self, member: int) -> bool:
        """Whether any receive would take a message of the member's."""
        return any(receive.member in (None, member) for receives in self._posted.values() for receive in receives)

    def other_tags(self, member: int | None) -> list[int]:
        """Those of the member's messages that wait for a receive."""
        return sorted(tag for tag, messages in self._held.items() if any(member in (None, m.member) for m in messages))


def _remove(table: dict[int, list[Delivery]] | dict[int, list[Held]], tag: int, index: int) -> None:
    del table[tag][index]
    if not table[tag]:
        del table[tag]
