"""The errors that Halay raises, the notices that it prints, and how both list ranks and hosts."""

import contextlib
import sys
from collections.abc import Iterable, Sequence

_NAMED_HOSTS = 3


class HorovodInternalError(RuntimeError):
    """A collective failed. Unless it is a `MismatchError`, the job has lost a rank."""


class MismatchError(HorovodInternalError):
    """The ranks made calls that do not fit together. The job is still usable, and a retry won't help."""


class UnreachableError(ConnectionError):
    """Hosts cannot connect to each other. `ranks` has a rank of each that was not reached, if that is known."""

    def __init__(self, text: str, ranks: Sequence[int] = ()) -> None:
        super().__init__(text)
        self.ranks = list(ranks)


class HostsUpdatedInterrupt(RuntimeError):
    """A worker is about to join or leave an elastic job. `elastic.run` catches it."""

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__("The job's workers are changing. Only a function that elastic.run decorates can go on.")
        self.skip_sync = skip_sync


def notice(text: str) -> None:
    """Tell the user something on standard error, in one write so that ranks don't interleave."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr may be closed or None
        sys.stderr.write(f"halay: {text}\n")
        sys.stderr.flush()


def list_ranks(ranks: list[int]) -> str:
    """`rank 1` or `ranks 0, 2-5`, from sorted ranks."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(parts)}"


def list_hosts(hosts: Iterable[str]) -> str:
    """Each name once, and only the first few."""
    names = list(dict.fromkeys(hosts))
    return ", ".join(names[:_NAMED_HOSTS]) + ", ..." * (len(names) > _NAMED_HOSTS)
