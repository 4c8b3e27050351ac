"""The place where all the ranks of a job on several hosts meet. It runs in the launcher, and does no I/O."""

from collections.abc import Callable, Sequence

from halay._control.messages import Message
from halay._control.seating import arrange
from halay._errors import list_ranks

_MAX_LISTED = 200


class Hub:
    """Collects a card from each rank that calls init(), and answers each with its seat."""

    def __init__(self, size: int, send: Callable[[int, Message], None]) -> None:
        self._size = size
        self._send = send
        # By the ranks that init() was given, which are none if it is for the whole job.
        self._cards: dict[tuple[int, ...], dict[int, Message]] = {}
        self._waiting: dict[int, tuple[int, ...]] = {}
        self._missing: dict[tuple[int, ...], str] = {}
        self._exits: dict[int, str] = {}

    def receive(self, rank: int, message: Message) -> None:
        if "card" in message:
            self._seat(rank, tuple(message["among"]), message["card"])
        elif rank not in self._waiting:  # The meeting has just ended, and the answer is on its way.
            return
        elif "who" in message:
            self._send(rank, {"missing": self._describe_missing(self._waiting[rank])})
        else:
            self._end(self._waiting[rank], {"absent": rank, "how": "died or gave up waiting"})

    def rank_exited(self, rank: int, how: str) -> None:
        """End every wait for `rank`. `how` completes "rank 1 ...", as in "exited with code 0"."""
        self._exits[rank] = how
        for among in [among for among in self._cards if rank in self._members(among)]:
            self._end(among, {"absent": rank, "how": how})

    def _members(self, among: tuple[int, ...]) -> Sequence[int]:
        return among or range(self._size)

    def _seat(self, rank: int, among: tuple[int, ...], card: Message) -> None:
        members = self._members(among)
        for gone, how in self._exits.items():
            if gone in members:
                self._send(rank, {"absent": gone, "how": how})
                return
        cards = self._cards.setdefault(among, {})
        cards[rank], self._waiting[rank] = card, among
        self._missing.pop(among, None)
        if len(cards) == len(members):
            self._forget(among)
            for member, seat in zip(members, arrange([cards[member] for member in members]), strict=True):
                self._send(member, {"seat": seat})

    def _describe_missing(self, among: tuple[int, ...]) -> str:
        if among not in self._missing:
            missing = sorted(set(self._members(among)) - self._cards[among].keys())
            self._missing[among] = list_ranks(missing[:_MAX_LISTED]) + " and more" * (len(missing) > _MAX_LISTED)
        return self._missing[among]

    def _end(self, among: tuple[int, ...], outcome: Message) -> None:
        for rank in self._forget(among):
            self._send(rank, outcome)

    def _forget(self, among: tuple[int, ...]) -> list[int]:
        self._missing.pop(among, None)
        ranks = list(self._cards.pop(among))
        for rank in ranks:
            self._waiting.pop(rank, None)
        return ranks
