"""Which ranks are on which host, and where each host is reached."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from halay._control.addresses import Address


@dataclass(frozen=True)
class JobHosts:
    names: Sequence[str]
    addresses: Sequence[Address]
    ranks: Sequence[Sequence[int]]

    @functools.cached_property
    def host_of(self) -> Mapping[int, int]:
        return {rank: host for host, ranks in enumerate(self.ranks) for rank in ranks}

    def ip_of(self, rank: int) -> str:
        return self.addresses[self.host_of[rank]].ip

    def group(self, ranks: Sequence[int]) -> list[list[int]]:
        """The members of a process set by host."""
        groups: dict[int, list[int]] = {}
        for member, rank in enumerate(ranks):
            groups.setdefault(self.host_of[rank], []).append(member)
        return list(groups.values())
