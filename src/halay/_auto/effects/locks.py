"""File locks. A rank that waited for another's lock could not come to a meeting, and the job would hang."""

import fcntl
from collections.abc import Callable
from types import ModuleType
from typing import Any

from halay._auto.effects import callers, single
from halay._auto.effects.originals import directly, replace
from halay._auto.imports import when_imported
from halay._auto.lockstep import lockstep


def install() -> None:
    replace(fcntl, "flock", _lock)
    replace(fcntl, "lockf", _lock)
    when_imported("filelock", _patch_filelock)


def _lock(original: Callable[..., Any], /, *args: Any) -> Any:
    if not lockstep.can_meet:
        return original(*args)
    return single.share("a lock", lambda: original(*args), reads=True)


def _patch_filelock(module: ModuleType) -> None:
    def acquire(original: Callable[..., Any], lock: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Rank 0 holds the script's lock for all. A library that locks expects other processes, so it gets them."""
        library = callers.calling_library()
        if single.can_share() and not library:
            single.share("a lock", lambda: original(lock, *args, **kwargs) and None, reads=True)
            return module.AcquireReturnProxy(lock=lock)
        with directly():
            held = original(lock, *args, **kwargs)
        if lockstep.can_meet:
            callers.locks[lock] = library
        return held

    def release(original: Callable[..., None], lock: Any, /, *args: Any, **kwargs: Any) -> None:
        with directly():
            original(lock, *args, **kwargs)
        if not lock.is_locked:
            callers.locks.pop(lock, None)

    replace(module.BaseFileLock, "acquire", acquire)
    replace(module.BaseFileLock, "release", release)
