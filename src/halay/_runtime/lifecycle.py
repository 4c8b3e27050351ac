"""init() and shutdown()."""

import atexit
import contextlib
import importlib
import operator
import threading
from collections.abc import Iterable
from typing import Any

from halay import _native
from halay._config import Placement, Settings, read_settings
from halay._errors import HorovodInternalError, MismatchError, UnreachableError
from halay._request import Payloads
from halay._runtime import claim, current, membership
from halay._runtime.meeting.mpi import is_communicator
from halay._runtime.membership import Membership, Return
from halay._runtime.process_sets import (
    ProcessSet,
    check_ranks,
    forget,
    global_process_set,
    parts_of,
    register_set,
    resolve_communicators,
)
from halay._runtime.register import register
from halay._runtime.session import Session
from halay._transport.interface import Cause

_changing = threading.RLock()


def init(comm: Any = None, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Join the job, and wait until every rank has. Without a launcher, this process is a job of one rank.

    `comm` makes a job of some of the launcher's processes: a list of their ranks, or an mpi4py communicator.
    `process_sets` are registered at once. More can be added at any time, so "dynamic" changes nothing.
    """
    current.refuse_if_borrowed("hvd.init()")
    with _changing:
        if current.session is not None:
            if sets := _list_sets(process_sets):
                _register_all(current.require_member(), sets)
            return
        communicator = comm if is_communicator(comm) else None
        settings = read_settings(has_communicator=communicator is not None)
        among = _check_ranks(comm, settings.placement) if communicator is None else []
        sets = _list_sets(process_sets)
        if (member := membership.enrol(settings)) is None:
            claim.refuse_if_claimed(settings)
            _begin(settings, among, communicator, sets)
            claim.claim(settings)
        elif among or communicator is not None or sets:
            raise ValueError(
                "The ranks of an elastic job change, so init() takes neither comm nor process_sets. "
                "Call add_process_set() in the function that elastic.run decorates."
            )
        else:
            _join_generation(settings, member)


def rejoin(comeback: Return) -> None:
    """Leave this generation of an elastic job, and wait for the next."""
    member = membership.of_this_process()
    assert member is not None
    member.comeback = _with_fault(comeback, current.require_session().fault()) if comeback.trouble else comeback
    shutdown()
    init()


def shutdown() -> None:
    """Leave the job. Requests that are still outstanding fail. `init()` may be called again."""
    _end(Cause.SHUT_DOWN)


def is_initialized() -> bool:
    """Whether `init()` has been called, and `shutdown()` not since."""
    return current.session is not None


def _begin(settings: Settings, among: list[int], communicator: Any, sets: list[ProcessSet]) -> None:
    current.session = Session(settings, among, communicator)
    global_process_set.ranks = list(range(current.session.placement.size))
    global_process_set.mpi_comm = communicator
    try:
        posts = _register_all(current.session, sets, b"timeline" * register.has_timeline(settings))
        current.session.begin_timing("init()", has_timeline=any(posts[:1]))
    except BaseException:
        shutdown()
        raise


def _join_generation(settings: Settings, member: Membership) -> None:
    """The roster counts the attempts, and ends a job that gets nowhere."""
    while True:
        try:
            _begin(settings, [], None, [])
            break
        except MismatchError:
            raise
        except (HorovodInternalError, ConnectionError) as error:
            unreachable = error.ranks if isinstance(error, UnreachableError) else []
            member.comeback = member.comeback._replace(trouble=str(error)[:1000], unreachable=unreachable)
    placement = current.require_session().placement
    if member.is_aside and placement.local_size < placement.size:
        with contextlib.suppress(ImportError):  # It takes seconds, for which the others would wait later.
            importlib.import_module("halay._transport.between.gloo")


def _with_fault(comeback: Return, fault: tuple[int, int] | None) -> Return:
    cause, culprit = fault or (Cause.FAILED, 0)
    return comeback._replace(is_stalled=cause == Cause.STALLED, unreachable=[culprit] * (cause == Cause.UNREACHABLE))


def _end(cause: Cause) -> None:
    # No lock: a signal handler or another thread must be able to end a wait while init() adds process sets.
    if current.session is None or current.is_forked:
        return
    session, current.session = current.session, None
    claim.release()
    forget(list(session.ranks))
    session.close(cause)


def _register_all(session: Session, sets: list[ProcessSet], post: bytes = b"") -> Payloads:
    """It returns every rank's `post`."""
    resolve_communicators(session, sets, "init()")
    size = session.placement.size
    seen = [list(range(size))]
    for index, process_set in enumerate(sets):
        check_ranks(process_set, size)
        if any(ranks in seen for ranks in parts_of(process_set)):
            raise ValueError(
                f"process_sets entry number {index} is a duplicate of an earlier one or of the global set: "
                f"{process_set}. Remove it."
            )
        seen += parts_of(process_set)
    posts = session.agree("init()", f"process_sets {seen[1:]}", post)
    for process_set in sets:
        register_set(session, process_set, "init()")
    return posts


def _check_ranks(comm: Any, placement: Placement) -> list[int]:
    """The ranks in `comm`, or none if it stands for the whole job."""
    try:
        ranks = [] if comm is None else list(map(operator.index, comm))
    except TypeError:
        raise ValueError(f"comm must be a list of ranks or an mpi4py communicator, not {comm!r}.") from None
    if ranks in ([], list(range(placement.size))):
        return []
    if min(ranks) < 0 or max(ranks) >= placement.size or len(set(ranks)) < len(ranks):
        raise ValueError(f"comm needs distinct ranks from 0 to {placement.size - 1}, not {ranks}.")
    if placement.rank not in ranks:
        raise ValueError(
            f"Rank {placement.rank} called init(comm={ranks}), which leaves it out. Give each rank a list that it "
            f"is in, such as [{placement.rank}]."
        )
    return ranks


def _list_sets(process_sets: Iterable[ProcessSet] | str | None) -> list[ProcessSet]:
    if process_sets is None or (isinstance(process_sets, str) and process_sets.lower() == "dynamic"):
        return []
    sets: list[Any] = list(process_sets) if isinstance(process_sets, Iterable) else [process_sets]
    if not all(isinstance(process_set, ProcessSet) for process_set in sets):
        raise ValueError(f'process_sets must be a list of ProcessSet objects or "dynamic", not {process_sets!r}.')
    return sets


# Registered on import, so that it runs after the script's own exit handlers, which may still communicate.
atexit.register(_native.close_graphs)  # Runs second, when no op waits for a peer any more.
atexit.register(_end, Cause.EXITED)
