"""init() and shutdown()."""

import atexit
import threading
from collections.abc import Iterable
from typing import Any

from halay import _native
from halay._config import read_settings
from halay._runtime import current
from halay._runtime.process_sets import ProcessSet, check_ranks, forget, global_process_set, register
from halay._runtime.session import Session
from halay._transport.interface import Cause

_changing = threading.RLock()


def init(comm: Iterable[int] | None = None, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Join the job, and wait until every rank has. Without a launcher, this process is a job of one rank.

    `process_sets` are registered at once. More can be added at any time, so "dynamic" changes nothing.
    """
    with _changing:
        if current.session is not None:
            if sets := _check_sets(process_sets, current.session.placement.size):
                _register_all(current.require_member(), sets)
            return
        settings = read_settings()
        size = settings.placement.size
        _check_comm(comm, size)
        sets = _check_sets(process_sets, size)
        current.session = Session(settings)
        global_process_set.ranks = list(range(size))
        try:
            _register_all(current.session, sets)
        except BaseException:
            shutdown()
            raise


def shutdown() -> None:
    """Leave the job. Requests that are still outstanding fail. `init()` may be called again."""
    _end(Cause.SHUT_DOWN)


def is_initialized() -> bool:
    """Whether `init()` has been called, and `shutdown()` not since."""
    return current.session is not None


def _end(cause: Cause) -> None:
    # No lock: a signal handler or another thread must be able to end a wait inside init().
    if current.session is None or current.is_forked:
        return
    session, current.session = current.session, None
    forget(list(session.ranks))
    session.close(cause)


def _register_all(session: Session, sets: list[ProcessSet]) -> None:
    session.agree("init()", f"process_sets {[process_set.ranks for process_set in sets]}")
    for process_set in sets:
        register(session, process_set, "init()")


def _check_comm(comm: Iterable[int] | None, size: int) -> None:
    if comm is not None and (not isinstance(comm, Iterable) or list(comm) not in ([], list(range(size)))):
        raise NotImplementedError(
            "init(comm=...) with an MPI communicator or with some of the ranks is not supported yet. "
            "Call init() on every rank, and use a process set."
        )


def _check_sets(process_sets: Iterable[ProcessSet] | str | None, size: int) -> list[ProcessSet]:
    if process_sets is None or (isinstance(process_sets, str) and process_sets.lower() == "dynamic"):
        return []
    sets: list[Any] = list(process_sets) if isinstance(process_sets, Iterable) else [process_sets]
    seen = [list(range(size))]
    for index, process_set in enumerate(sets):
        if not isinstance(process_set, ProcessSet):
            raise ValueError(f'process_sets must be a list of ProcessSet objects or "dynamic", not {process_sets!r}.')
        check_ranks(process_set, size)
        if process_set.ranks in seen:
            raise ValueError(
                f"process_sets entry number {index} is a duplicate of an earlier one or of the global set: "
                f"{process_set}. Remove it."
            )
        seen.append(process_set.ranks)
    return sets


# Registered on import, so that it runs after the script's own exit handlers, which may still communicate.
atexit.register(_native.close_graphs)  # Runs second, when no op waits for a peer any more.
atexit.register(_end, Cause.EXITED)
