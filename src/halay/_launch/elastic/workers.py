"""What the roster knows of each worker, and how it ranks them."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from halay._config import Placement
from halay._control.messages import Message


@dataclass(eq=False)
class Worker:
    number: int
    host: str
    slot: int
    is_founder: bool  # It is one of the first, for whom the first generation waits.
    # While it waits for a seat: its card, since when, and what it says of its last generation.
    card: Message | None = None
    waits_since: float = 0.0
    report: Message = field(default_factory=dict)
    is_asked_for_door: bool = False
    rank: int | None = None  # In the present generation.
    holds_state: bool = False
    is_training: bool = False  # It is inside the elastic function.
    error: str = ""  # What came out of that function.
    # As it last reported them: the number of that function's call, and the job's progress.
    call: int = 0
    progress: int = 0
    must_exit_by: float = math.inf
    is_preempted: bool = False
    is_surplus: bool = False  # Its slot is no longer offered.
    is_dismissed: bool = False  # It has been told to leave, or has been killed.

    def __str__(self) -> str:
        return f"worker {self.number} ({'' if self.rank is None else f'rank {self.rank}, '}{self.host})"

    @property
    def is_going(self) -> bool:
        return self.is_preempted or self.is_surplus

    @property
    def has_returned(self) -> bool:
        return self.holds_state and not self.is_training and not self.error

    @property
    def claim(self) -> tuple[bool, bool, int, int, int]:
        """The greatest holds the state to go on from."""
        return self.holds_state, self.rank is not None, self.call, self.report.get("commit", -1), -self.number


def by_host(workers: Iterable[Worker]) -> dict[str, list[Worker]]:
    groups: dict[str, list[Worker]] = {}
    for worker in workers:
        groups.setdefault(worker.host, []).append(worker)
    return groups


def in_rank_order(workers: Sequence[Worker], most: int) -> list[Worker]:
    """Rank 0 holds the newest commit, so every sync can take it from there. A host's ranks are neighbours."""
    first = max(workers, key=lambda worker: worker.claim)
    chosen = sorted(workers, key=lambda worker: (worker is not first, worker.rank is None, worker.number))[:most]
    return [worker for group in by_host(chosen).values() for worker in group]


def place(ranked: Sequence[Worker]) -> dict[Worker, Placement]:
    """Local ranks go by slots, so on a full host each worker has the local rank by which it chose its GPU."""
    groups = by_host(ranked)
    ranks = {worker: rank for rank, worker in enumerate(ranked)}
    cross_sizes = Counter(local for group in groups.values() for local in range(len(group)))
    cross_ranks: Counter[int] = Counter()
    placements = {}
    for host, group in groups.items():
        for local, worker in enumerate(sorted(group, key=lambda worker: worker.slot)):
            numbers = (ranks[worker], len(ranked), local, len(group), cross_ranks[local], cross_sizes[local])
            placements[worker] = Placement(*numbers, host)
            cross_ranks[local] += 1
    return placements


def choose_host_to_drop(waiting: Sequence[Worker]) -> str | None:
    """If some of these workers could not reach others: the host that the job can best do without."""
    hosts = {worker.number: worker.host for worker in waiting}
    cuts = {
        (worker.host, hosts[number])
        for worker in waiting
        for number in worker.report.get("unreachable", ())
        if hosts.get(number, worker.host) != worker.host
    }
    groups, blame = by_host(waiting), Counter(unreached for _, unreached in cuts)

    def expendability(host: str) -> tuple[bool, int, int, int]:
        group = groups[host]
        return not any(worker.holds_state for worker in group), blame[host], -len(group), group[0].number

    return max({host for cut in cuts for host in cut}, key=expendability, default=None)
