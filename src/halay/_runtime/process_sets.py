"""Subsets of the ranks that run collectives among themselves."""

import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from halay._engine.engine import Engine
from halay._request import pack_counts, unpack_counts
from halay._runtime import current
from halay._runtime.meeting.mpi import is_communicator, ranks_within
from halay._runtime.session import GLOBAL_ID, Session


class ProcessSet:
    """A set of ranks. Register it with `init(process_sets=[...])` or `add_process_set()` before use."""

    def __init__(self, ranks_or_comm: Any) -> None:
        """From ranks of the job, or from an mpi4py communicator, whose ranks are known once it is registered."""
        self.mpi_comm = ranks_or_comm if is_communicator(ranks_or_comm) else None
        try:
            self.ranks: list[int] = sorted(map(operator.index, ranks_or_comm if self.mpi_comm is None else ()))
        except TypeError:
            raise ValueError(f"A ProcessSet takes a list of ranks, not {ranks_or_comm!r}.") from None
        self.process_set_id: int | None = None
        # For a communicator that was split: the ranks of every part.
        self._parts: list[list[int]] = []

    def size(self) -> int | None:
        """The number of ranks in the set, or None if it is not registered."""
        if self.process_set_id is None:
            return None
        return len(current.require_session().ranks[self.process_set_id])

    def rank(self) -> int | None:
        """This process's position in the set, or None if the set is not registered."""
        if self.process_set_id is None:
            return None
        if not self.included():
            raise _not_included(self)
        return self.ranks.index(current.require_session().placement.rank)

    def included(self) -> bool:
        """Whether this process is in the set."""
        return current.require_session().placement.rank in self.ranks

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, mpi_comm={self.mpi_comm})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "ProcessSet":
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        # An id means nothing in another job.
        return "global_process_set" if self is global_process_set else (ProcessSet, (self.ranks,))


global_process_set = ProcessSet([])
global_process_set.process_set_id = GLOBAL_ID

# The objects that hold an id, so that it can be taken back before another set gets it.
_registered: weakref.WeakSet[ProcessSet] = weakref.WeakSet()


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Register a process set. Every rank of the job must call this, whether it is in the set or not."""
    session = current.require_member()
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    resolve_communicators(session, [process_set], "add_process_set()")
    session.agree("add_process_set()", _describe(process_set))
    check_ranks(process_set, session.placement.size)
    if any(session.find(tuple(ranks)) is not None for ranks in parts_of(process_set)):
        raise ValueError(f"Attempted to add a duplicate process set: {process_set}. Use the one that exists.")
    register_set(session, process_set, "add_process_set()")
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Unregister a process set, on every rank of the job. False for the global or an unregistered one."""
    session = current.require_member()
    check_process_set(process_set)
    set_id = process_set.process_set_id
    if set_id is None or set_id == GLOBAL_ID:
        return False
    session.agree("remove_process_set()", _describe(process_set))
    set_ids = [known for known, ranks in session.ranks.items() if list(ranks) in parts_of(process_set)]
    for known in set_ids:
        session.remove(known)
    forget(set_ids)
    return True


def engine_of(process_set: ProcessSet) -> Engine:
    try:
        return current.session.engines[process_set.process_set_id]  # type: ignore[union-attr, index]
    except (AttributeError, KeyError):
        pass
    current.require_member()
    check_registered(process_set)
    raise _not_included(process_set)


def check_process_set(process_set: object) -> None:
    if not isinstance(process_set, ProcessSet):
        raise TypeError(f"process_set must be a ProcessSet, as add_process_set() returns, not {process_set!r}.")


def check_registered(process_set: ProcessSet) -> None:
    check_process_set(process_set)
    if process_set.process_set_id not in current.require_session().ranks:
        raise ValueError(f"{process_set} is not registered. Pass it to init() or add_process_set() on every rank.")


def check_ranks(process_set: ProcessSet, size: int) -> None:
    ranks = process_set.ranks
    if not ranks or ranks[0] < 0 or ranks[-1] >= size or len(set(ranks)) < len(ranks):
        raise ValueError(f"A process set needs one or more distinct ranks from 0 to {size - 1}, not {ranks}.")


def resolve_communicators(session: Session, sets: Sequence[ProcessSet], call: str) -> None:
    """Find the ranks of the sets that were made from communicators.

    After a split, ranks pass different communicators in one place. All of those are registered, and the object stands
    for the one that holds this rank, or for the first if none does.
    """
    for process_set in sets:
        if process_set.mpi_comm is None:
            continue
        if session.communicator is None:
            raise ValueError("A ProcessSet from a communicator needs a job under MPI. Use --mpi, or pass its ranks.")
        own = sorted(ranks_within(session.communicator, process_set.mpi_comm)) if process_set.mpi_comm else []
        posts = session.agree(call, "a process set from a communicator", pack_counts(own))
        parts = sorted(unpack_counts(post) for post in set(posts) if post)
        process_set.ranks = own or list(parts[0] if parts else ())
        process_set._parts = [list(part) for part in parts]


def parts_of(process_set: ProcessSet) -> list[list[int]]:
    """The sets that are registered for this object. They are the same on every rank."""
    return process_set._parts or [process_set.ranks]


def register_set(session: Session, process_set: ProcessSet, call: str) -> None:
    for ranks in map(tuple, parts_of(process_set)):
        if session.find(ranks) is None:
            session.add(ranks, call)
    process_set.process_set_id = session.find(tuple(process_set.ranks))
    _registered.add(process_set)


def forget(set_ids: Sequence[int]) -> None:
    for process_set in list(_registered):
        if process_set.process_set_id in set_ids:
            process_set.process_set_id = None
            _registered.discard(process_set)


def _describe(process_set: ProcessSet) -> str:
    return f"ranks {' and '.join(map(str, parts_of(process_set)))}"


def _not_included(process_set: ProcessSet) -> ValueError:
    rank = current.require_session().placement.rank
    return ValueError(f"Rank {rank} is not part of {process_set}. Guard the call with `if process_set.included():`.")
