"""Replaces functions, and lets a thread use them as they were."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Self

from halay._auto.lockstep import lockstep


class _Thread(threading.local):
    is_direct = False


_thread = _Thread()
_builtins: dict[int, "_Builtin"] = {}


@contextlib.contextmanager
def directly() -> Iterator[None]:
    """In here every call does what it says, on this rank and with no meeting."""
    before, _thread.is_direct = _thread.is_direct, True
    try:
        with lockstep.apart():
            yield
    finally:
        _thread.is_direct = before


def is_direct() -> bool:
    return _thread.is_direct or lockstep.is_alone


def replace(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """A call of `owner.name`, if there is one, becomes `wrapper(original, ...)` until rank 0 is alone."""
    if (original := getattr(owner, name, None)) is None:
        return

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs) if lockstep.is_alone else wrapper(original, *args, **kwargs)
        except OSError as error:
            _hide_own_frames(error)
            raise

    if isinstance(owner, ModuleType):  # Where pickle looks for it.
        replacement.__module__, replacement.__qualname__ = owner.__name__, name
    if not isinstance(original, type(len)):
        setattr(owner, name, replacement)
        return
    builtin = _builtins.setdefault(id(original), _Builtin(replacement))
    setattr(owner, name, functools.update_wrapper(builtin, replacement))
    for supporters in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        if original in supporters:
            supporters.add(builtin)


def replace_copies() -> None:
    """Modules that are loaded already may have a builtin under a name of their own, as tarfile has `open`."""
    for name, module in list(sys.modules.items()):
        if name not in ("posix", "_io", "fcntl") and not name.startswith(("_frozen_importlib", "importlib")):
            members = getattr(module, "__dict__", {})
            for key in [key for key, value in members.items() if id(value) in _builtins]:
                members[key] = _builtins[id(members[key])]


def _hide_own_frames(error: OSError) -> None:
    """A missing file is the script's matter. Our frames would also form a cycle that keeps the script's files open."""
    kept, entry = [], error.__traceback__
    while entry:
        if os.path.dirname(entry.tb_frame.f_code.co_filename) != os.path.dirname(__file__):
            kept.append(entry)
        entry = entry.tb_next
    for each in reversed(kept):
        each.tb_next, entry = entry, each
    error.__traceback__ = entry


class _Builtin(functools.partial[Any]):
    """Like a builtin, and unlike a function, it doesn't become a method when a class keeps it."""

    __name__: str

    def __get__(self, *_: object) -> Self:
        return self

    def __reduce__(self) -> str:
        return self.__name__
