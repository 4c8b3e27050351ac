"""The one session of this process."""

import os

from halay._runtime.session import Session

session: Session | None = None
is_forked = False
# The flag, such as --auto, with which the launcher distributes a script that is not meant to know of the session.
borrowed_by = ""
# In a forked child. What they hold is the parent's to release.
_parents_engines: list[object] = []


def require_session() -> Session:
    if session is None:
        raise ValueError("Horovod has not been initialized; use hvd.init().")
    return session


def require_member() -> Session:
    """The session, for a call that talks to other ranks."""
    refuse_if_forked()
    return require_session()


def refuse_if_forked() -> None:
    if is_forked:
        raise RuntimeError(
            "This process was forked from a rank after init(), as a data loader's workers are. It may ask for "
            "rank() and size(), but only the rank itself can take part in collectives."
        )


def refuse_if_borrowed(call: str) -> None:
    if borrowed_by:
        raise RuntimeError(
            f"This script calls {call}, so it distributes itself, but {borrowed_by} is for scripts that don't. "
            f"Start it without {borrowed_by}."
        )


def _after_fork() -> None:
    global is_forked
    if session is not None:
        is_forked = True
        _parents_engines.extend(session.engines.values())
        session.engines.clear()


os.register_at_fork(after_in_child=_after_fork)
