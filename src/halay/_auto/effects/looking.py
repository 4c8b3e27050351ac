"""Calls that only look at files. They take no meeting, unless the ranks might see different things."""

import functools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from halay._auto.effects import names, single, storage
from halay._auto.effects.originals import directly, is_direct, replace
from halay._auto.lockstep import lockstep

_PIECE_BYTES = 16 << 20


def install() -> None:
    for name in ("stat", "lstat", "access", "readlink", "chdir", "statvfs", "listxattr", "getxattr"):
        replace(os, name, functools.partial(_look, name in ("stat", "lstat")))
    replace(os, "listdir", _list)
    replace(os, "scandir", _scan)


def settle(path: Any) -> Any:
    """The path to read, once rank 0 has written all that comes before."""
    if is_direct() or not names.is_path(path):
        return path
    if names.is_unsettled(names.for_reading(path)):
        single.share("reading a file", single.nothing, [path], reads=True)
    return names.for_reading(path)


def open_for_reading(path: Any, perform: Callable[[Any], int]) -> int:
    """The others read a copy of an unsettled file, since rank 0 may append to it before they are done."""
    if names.is_unsettled(names.for_reading(path)) and single.can_share():
        size = single.share("reading a file", _size_to_copy, [path], reads=True)
        if size is not None and (copy := _copy(path, size)) is not None:
            return copy
    return perform(names.for_reading(path))


def _size_to_copy(path: Any) -> int | None:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return None
    size = os.path.getsize(path)
    return size if size <= _PIECE_BYTES or names.absolute(path) in names.uneven else None


def _copy(path: Any, size: int) -> int | None:
    def read(start: int) -> bytes:
        with open(path, "rb") as file:
            return os.pread(file.fileno(), min(_PIECE_BYTES, size - start), start)

    with directly():
        copy = tempfile.TemporaryFile()  # noqa: SIM115
    with copy:
        for start in range(0, size, _PIECE_BYTES):
            piece = single.share("a piece of a file", functools.partial(read, start), reads=True)
            if piece is None:
                return None
            if not lockstep.is_leader:
                copy.write(piece)
        copy.seek(0)
        return None if lockstep.is_leader else os.dup(copy.fileno())


def _look(meets: bool, original: Callable[..., Any], /, path: Any, *args: Any, **kwargs: Any) -> Any:
    if names.are_plain() or is_direct() or not names.is_path(path) or kwargs.get("dir_fd") is not None:
        return original(path, *args, **kwargs)
    if not (meets and names.is_unsettled(target := names.for_reading(path))):
        return original(target if meets else names.translate(path), *args, **kwargs)

    def look(target: Any) -> Any:
        return original(target, *args, **kwargs)

    return single.share("looking at a file", look, [path], otherwise=look, reads=True)


def _list(original: Callable[..., list[Any]], /, path: Any = None) -> list[Any]:
    if is_direct():
        return original(path)
    order = _leaders_order(path)
    found = original(names.translate(path))
    return sorted(found, key=lambda name: order.get(os.fsdecode(name), len(order))) if order else found


def _scan(original: Callable[..., Any], /, path: Any = None) -> Any:
    if is_direct():
        return original(path)
    order = _leaders_order(path)
    entries = original(names.translate(path))
    if not order:
        return entries
    with entries:
        return _Entries(sorted(entries, key=lambda entry: order.get(os.fsdecode(entry.name), len(order))))


def _leaders_order(path: Any) -> dict[str, int]:
    """Two copies of a folder list their files in different orders, and a data set may be made from the list."""
    if not storage.has_several_hosts or isinstance(path, int) or not single.can_share():
        return {}
    found = single.share("listing a folder", lambda: os.listdir(path), reads=True)
    return {} if lockstep.is_leader else {os.fsdecode(name): index for index, name in enumerate(found or ())}


class _Entries:
    def __init__(self, entries: Iterable[os.DirEntry[Any]]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[os.DirEntry[Any]]:
        return self

    def __next__(self) -> os.DirEntry[Any]:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
