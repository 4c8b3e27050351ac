"""Every case in which a peer was faster than a contestant of Halay's."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from halay._bench.contestants import Role
from halay._bench.figures import Figure, ratio

Cost = tuple[str, str, str, Figure]  # the call or the kind of training, the size or the model, the contestant, its cost


@dataclass(frozen=True)
class Loss:
    what: str
    case: str
    contestant: str
    peer: str
    ratio: Figure  # the contestant's cost divided by the peer's


def find_losses(costs: Iterable[Cost], roles: Mapping[str, Role]) -> Iterator[Loss]:
    by_case: dict[tuple[str, str], dict[str, Figure]] = {}
    for what, case, name, cost in costs:
        by_case.setdefault((what, case), {})[name] = cost
    for (what, case), each in by_case.items():
        ours, peers = ([name for name in each if roles[name] is role] for role in (Role.HALAY, Role.PEER))
        for name in ours:
            for peer in peers:
                if (figure := ratio(each[name].repeats, each[peer].repeats)).median > 1:
                    yield Loss(what, case, name, peer, figure)
