"""From the ranks' cards to their seats: who shares a host, and whom each host's leader calls."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from halay._config import Placement
from halay._control.addresses import Address, rank_candidates
from halay._control.discovery import Endpoint, hosts_to_probe
from halay._control.messages import Message

# Each leader talks to at most this many below it. A wide tree is a shallow one: two levels hold 273 hosts.
FAN_OUT = 16


class Card(NamedTuple):
    """What a rank says of itself."""

    host: str  # Equal for ranks that can share memory.
    hostname: str
    network: str
    port: int
    addresses: Sequence[Address]


class Seat(NamedTuple):
    """What a rank is told. Its size does not grow with the job, but for the logarithm of the hosts."""

    placement: Placement
    meeting: str  # A random name, the same for all.
    host: int
    host_count: int
    neighbours: Sequence[int]  # The ranks of this host. The first is its leader.
    # For a leader: its own door, and those that it probes, which include its parent's.
    endpoints: Sequence[Endpoint]

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Seat":
        placement, meeting, host, host_count, neighbours, endpoints = fields
        return cls(Placement(**placement), meeting, host, host_count, neighbours, [*map(Endpoint.from_json, endpoints)])


def arrange(cards: Sequence[Message]) -> list[list[Any]]:
    """Each rank's `Seat`, ready for JSON, from the fields of each rank's `Card`."""
    ranks_by_host: dict[str, list[int]] = {}
    for rank, card in enumerate(cards):
        ranks_by_host.setdefault(card["host"], []).append(rank)
    hosts = list(ranks_by_host.values())
    leaders = [cards[ranks[0]] for ranks in hosts]
    candidates = rank_candidates([(card["network"], [Address(*a) for a in card["addresses"]]) for card in leaders])
    doors = [Endpoint(n, card["hostname"], card["port"], candidates[n], hosts[n][0]) for n, card in enumerate(leaders)]

    meeting = os.urandom(12).hex()
    cross_sizes = Counter(local_rank for ranks in hosts for local_rank in range(len(ranks)))
    cross_ranks: Counter[int] = Counter()
    seats: list[list[Any]] = [[] for _ in cards]
    for host, ranks in enumerate(hosts):
        parent, _ = tree_neighbours(host, len(hosts))
        called = dict.fromkeys([host, *hosts_to_probe(host, len(hosts)), parent or 0])
        for local, rank in enumerate(ranks):
            numbers = (rank, len(cards), local, len(ranks), cross_ranks[local], cross_sizes[local])
            cross_ranks[local] += 1
            endpoints = [] if local else [doors[other] for other in called]
            seats[rank] = [vars(Placement(*numbers, doors[host].hostname)), meeting, host, len(hosts), ranks, endpoints]
    return seats


def deal_ranks(hosts: Sequence[str], hostnames: Sequence[str]) -> list[tuple[int, Placement]]:
    """For processes that a scheduler has placed: by rank, the index of a process and its place.

    Those with equal `hosts` get consecutive ranks, and the first process gets rank 0.
    """
    first: dict[str, int] = {}
    for index, host in enumerate(hosts):
        first.setdefault(host, index)
    order = sorted(range(len(hosts)), key=lambda index: first[hosts[index]])
    seats = arrange([Card(hosts[index], hostnames[index], "", 0, [])._asdict() for index in order])
    return [(index, Placement(**seat[0])) for index, seat in zip(order, seats, strict=True)]


def tree_neighbours(host: int, count: int) -> tuple[int | None, list[int]]:
    """A host's parent and children. Each subtree is a range of hosts that begins with its root."""
    parent, root, end = None, 0, count
    while True:
        step = max(1, -(-(end - root - 1) // FAN_OUT))
        if root == host:
            return parent, list(range(root + 1, end, step))
        parent, root = root, host - (host - root - 1) % step
        end = min(end, root + step)
