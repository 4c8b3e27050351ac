"""Where an elastic job has room for a worker. A slot is blacklisted on its own, and not with its host."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

# Workers that fail this often in a row, before they have joined, will not do better in that slot.
_FALSE_STARTS = 3
# The shortest cool-down range for a host that has failed, each retry of which is a login.
_HOST_COOLDOWN = (1.0, 10.0)


@dataclass
class _Host:
    capacity: int = 0
    used: set[int] = field(default_factory=set)
    blocked_until: dict[int, float] = field(default_factory=dict)
    failures: Counter[int] = field(default_factory=Counter)
    false_starts: Counter[int] = field(default_factory=Counter)

    @property
    def room(self) -> int:
        return self.capacity - len(self.used) - len(self.blocked_until)

    def unused(self) -> Iterator[int]:
        return (slot for slot in itertools.count() if slot not in self.used and slot not in self.blocked_until)


class Slots:
    def __init__(self, cooldown: Sequence[float] | None) -> None:
        self._cooldown = cooldown
        self._hosts: dict[str, _Host] = {}

    def offer(self, capacities: Mapping[str, int]) -> None:
        """A host that shrinks loses its blacklisted slots first: they are the likeliest to have gone."""
        for name in capacities:
            self._hosts.setdefault(name, _Host())
        for name, host in list(self._hosts.items()):
            capacity = capacities.get(name, 0)
            for slot in list(host.blocked_until)[: max(0, host.capacity - capacity)]:
                del host.blocked_until[slot]
            host.capacity = capacity
            if not capacity and not host.used:
                del self._hosts[name]

    def capacity(self, name: str) -> int:
        return self._hosts[name].capacity if name in self._hosts else 0

    def free(self, now: float) -> int:
        for host in self._hosts.values():
            host.blocked_until = {slot: until for slot, until in host.blocked_until.items() if until > now}
        return sum(max(0, host.room) for host in self._hosts.values())

    def will_free_any(self) -> bool:
        return any(until < math.inf for host in self._hosts.values() for until in host.blocked_until.values())

    def take(self, count: int) -> list[tuple[str, int]]:
        """Up to `count` slots, filling one host after the other."""
        taken: list[tuple[str, int]] = []
        for name, host in self._hosts.items():
            slots = list(itertools.islice(host.unused(), max(0, min(host.room, count - len(taken)))))
            host.used.update(slots)
            taken += [(name, slot) for slot in slots]
        return taken

    def renumber(self, name: str, wanted: Mapping[int, int]) -> dict[int, int]:
        """Give some slots new numbers, and those that had them the ones left over. Returns all the changes."""
        host, old, new = self._hosts[name], set(wanted), set(wanted.values())
        changes = {**wanted, **dict(zip(sorted(new - old), sorted(old - new), strict=True))}
        host.used = {changes.get(slot, slot) for slot in host.used}
        host.blocked_until = {changes.get(slot, slot): until for slot, until in host.blocked_until.items()}
        return changes

    def release(self, name: str, slot: int) -> None:
        self._hosts[name].used.discard(slot)

    def block(
        self, name: str, slot: int, now: float, *, is_false_start: bool = False, is_host_down: bool = False
    ) -> None:
        """Release a slot, and keep it empty for the cool-down, which doubles with each failure."""
        host = self._hosts[name]
        host.used.discard(slot)
        host.false_starts[slot] = host.false_starts[slot] + 1 if is_false_start else 0
        if host.room <= 0:  # The slot has been withdrawn anyway.
            return
        seconds = math.inf
        if self._cooldown and host.false_starts[slot] < _FALSE_STARTS:
            least, most = map(max, self._cooldown, _HOST_COOLDOWN) if is_host_down else self._cooldown
            seconds = min(most, least * 2 ** min(host.failures[slot], 32))
        host.failures[slot] += 1
        host.blocked_until[slot] = now + seconds

    def block_the_rest(self, name: str, now: float) -> None:
        """Of a host that has failed as a whole."""
        if host := self._hosts.get(name):
            for slot in list(itertools.islice(host.unused(), max(0, host.room))):
                self.block(name, slot, now, is_host_down=True)
