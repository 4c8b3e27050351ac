"""The calls that involve no array. Each waits for the compiled collectives that come before it."""

import atexit
import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from halay._api import basics, objects
from halay._errors import HorovodInternalError, notice
from halay._graphs.resizing import place
from halay._runtime import current
from halay._runtime.process_sets import ProcessSet, global_process_set
from halay.jax._order import name_or_default, synchronize

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_FAILURES = (HorovodInternalError, jax.errors.JaxRuntimeError)
_LOOKS = ("__name__", "__qualname__", "__doc__")  # Not the module, in which pickle looks for a function.
_traced_for: list[tuple[int, int]] = []


def _in_order(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(function, _LOOKS)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        synchronize()
        return function(*args, **kwargs)

    return call


@functools.wraps(basics.init, _LOOKS)
def init(*args: Any, **kwargs: Any) -> None:
    synchronize()
    basics.init(*args, **kwargs)
    if not _traced_for:
        _traced_for.append(place())
    forget_stale_traces()


def forget_stale_traces() -> None:
    """A jitted function has the rank and the size as constants, so it must be traced again when they change."""
    if _traced_for != [place()]:
        jax.clear_caches()
        _traced_for[:] = [place()]


def drain() -> None:
    """After a failure: let the computations in flight end, so that none reaches the next job, and drop their error."""
    with contextlib.suppress(*_FAILURES):
        synchronize()


barrier = _in_order(basics.barrier)
join = _in_order(basics.join)
add_process_set = _in_order(basics.add_process_set)
remove_process_set = _in_order(basics.remove_process_set)


@_in_order
def broadcast_object(
    obj: _Result, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> _Result:
    """Return the root's `obj` on every rank. What the others pass is ignored."""
    return objects.broadcast_object(obj, root_rank, name_or_default(name), process_set)


@_in_order
def allgather_object(obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set) -> list[Any]:
    """Return every rank's `obj`, in rank order."""
    return objects.allgather_object(obj, name_or_default(name), process_set)


def shutdown() -> None:
    """Let the compiled collectives finish, and leave the job. `init()` may be called again."""
    try:
        _finish()
    finally:
        _abandon()


def _finish() -> None:
    try:
        synchronize()
    except _FAILURES as error:  # Not raised: shutdown() is how a script recovers from it.
        notice(f"a compiled function failed: {error}")


def _abandon() -> None:
    """Leaving the job ends the waits, and no computation may call into Python once that has begun to exit."""
    basics.shutdown()
    drain()


# Registered after the exit handlers of JAX and of the runtime, so it runs before them.
@atexit.register
def _at_exit() -> None:
    if current.is_forked:
        return
    # After an uncaught exception, such as Ctrl-C, the peers may never make the calls that this rank waits in.
    if hasattr(sys, "last_value"):
        _abandon()
        return
    try:
        _finish()
    except BaseException:
        _abandon()
        raise
