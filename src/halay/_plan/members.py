"""The members of a process set, and how messages name them and their calls."""

from collections.abc import Iterable
from dataclasses import dataclass

from halay._errors import list_ranks
from halay._request import Kind, Label


@dataclass(frozen=True)
class Members:
    """A member is an index into these. Messages use the job-wide ranks, which users know."""

    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    # Not known from the names, which two hosts may share.
    spans_hosts: bool = False

    def __len__(self) -> int:
        return len(self.ranks)

    def describe(self, members: Iterable[int]) -> str:
        """As in `rank 1 (node2)`."""
        members = sorted(members)
        hosts = list(dict.fromkeys(self.hosts[member] for member in members))
        shown = ", ".join(hosts[:3]) + (", ..." if len(hosts) > 3 else "")
        return f"{list_ranks([self.ranks[member] for member in members])} ({shown})"


def describe_call(kind: Kind, label: Label | None) -> str:
    """As in `allreduce "fc.weight"`, or `allreduce #3` for the third unnamed call."""
    if label is None or kind is Kind.BARRIER:
        return kind.value
    if kind is Kind.AGREEMENT:
        return str(label)
    return f'{kind.value} "{label}"' if isinstance(label, str) else f"{kind.value} #{label}"
