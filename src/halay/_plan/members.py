"""The members of a process set, and how messages name them and their calls."""

from collections.abc import Iterable
from dataclasses import dataclass

from halay._errors import list_hosts, list_ranks
from halay._request import Kind, Label, Signature


@dataclass(frozen=True)
class Wording:
    """The parts of messages that depend on the API in use. These are for Horovod's."""

    shut_down: str = "called shutdown() or removed the process set"
    start_again: str = "To go on, call shutdown() and init() on every rank."
    same_calls: str = "Every rank must make the same calls, under the same names."
    time_limit: str = "The limit is set by --stall-check-shutdown-time-seconds."


@dataclass(frozen=True)
class Members:
    """A member is an index into these. Messages use the job-wide ranks, which users know."""

    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    # Not known from the names, which two hosts may share.
    spans_hosts: bool = False
    wording: Wording = Wording()

    def __len__(self) -> int:
        return len(self.ranks)

    def describe(self, members: Iterable[int]) -> str:
        """As in `rank 1 (node2)`."""
        members = sorted(members)
        shown = list_hosts(self.hosts[member] for member in members)
        return f"{list_ranks(sorted(self.ranks[member] for member in members))} ({shown})"


def describe_call(signature: Signature, label: Label | None) -> str:
    """As in `allreduce "fc.weight"`, or `allreduce #3` for the third unnamed call."""
    kind = signature.kind
    name = signature.call.partition("(")[0] or kind.value
    if label is None or (kind is Kind.BARRIER and not signature.call):
        return name
    if kind is Kind.AGREEMENT:
        return str(label)
    return f'{name} "{label}"' if isinstance(label, str) else f"{name} #{label}"
