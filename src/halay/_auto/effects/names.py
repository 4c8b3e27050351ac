"""What a path stands for on this rank. Every key is absolute."""

import collections
import contextlib
import os
import shutil
import tempfile
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from halay._auto.effects.originals import directly
from halay._auto.lockstep import lockstep

_DEVICES = ("/dev/", "/proc/", "/sys/")
_MOST_SHADOWS = 64


class _Shadow(NamedTuple):
    """A rank's own version of a file that it had to write without rank 0. It has no name, so it leaves no litter."""

    descriptor: int
    meetings: int | None  # It lasts while the count of meetings is this. After the next, rank 0's file is complete.


# This rank's names with the time, a process id or a uuid in them, and rank 0's.
aliases: dict[str, str] = {}
# Libraries' temporary files and folders, of which each rank has its own.
private: set[str] = set()
# Files that may change, or be named differently, with no meeting. Reading one takes a meeting instead.
unsettled: set[str] = set()
open_for_writing: collections.Counter[str] = collections.Counter()
# Those that were last written with a rank absent. Its host may have another version.
uneven: set[str] = set()
_shadows: dict[str, _Shadow] = {}


def is_path(path: Any) -> bool:
    return isinstance(path, str | bytes | os.PathLike)


def absolute(path: Any) -> str:
    try:
        return os.path.abspath(os.fsdecode(path))
    except FileNotFoundError:  # The working folder has been removed.
        return os.fsdecode(path)


def beneath(folder: int | None, path: Any) -> Any:
    """For a call with a `dir_fd`."""
    return path if folder is None else os.path.join(os.readlink(f"/proc/self/fd/{folder}"), os.fsdecode(path))


def is_private(name: str) -> bool:
    return (name.startswith(_DEVICES) and not name.startswith("/dev/shm/")) or bool(nearest(name, private))


def remove_private(name: str) -> None:
    if nearest(name, private):
        with directly(), contextlib.suppress(OSError):
            shutil.rmtree(name) if os.path.isdir(name) else os.unlink(name)


def nearest(name: str, known: Container[str]) -> str:
    """`name`, or else the closest folder above it, that is among the `known`."""
    while known and name and name not in known:
        name = name.rpartition("/")[0]
    return name if known else ""


def translate(path: Any) -> Any:
    """Rank 0's name for it. Where that is the same, `path` stays as it was given."""
    if not aliases or not is_path(path) or not (known := nearest(name := absolute(path), aliases)):
        return path
    return like(path, aliases.get(known, known) + name[len(known) :])


def like(path: Any, name: str) -> Any:
    if isinstance(path, bytes):
        return os.fsencode(name)
    is_pathlib = hasattr(path, "with_name")
    return type(path)(name) if is_pathlib else name + "/" * os.fsdecode(path).endswith("/")


def learn(own: str, leaders: str) -> None:
    """At the same call, this rank has said `own` and rank 0 `leaders`."""
    ours, theirs = own.split("/"), leaders.split("/")
    if len(ours) != len(theirs) or (own == leaders and not aliases):
        return
    real = ""
    for depth in range(1, len(ours)):
        prefix = "/".join(ours[: depth + 1])
        aliases.pop(prefix, None)
        with directly():
            # A folder that exists is meant, as when the hosts have different homes.
            is_same = ours[depth] == theirs[depth] or os.path.isdir(f"{real}/{ours[depth]}")
        real += f"/{ours[depth] if is_same else theirs[depth]}"
        aliases.pop(real, None)
        if not is_same:
            aliases[prefix] = real


def are_plain() -> bool:
    return not (aliases or _shadows or unsettled or open_for_writing or uneven)


def is_unsettled(path: Any) -> bool:
    name = absolute(path)
    return name in open_for_writing or name in unsettled or name in uneven


def for_reading(path: Any) -> Any:
    path = translate(path)
    if _shadows and is_path(path) and (shadow := _shadows.get(name := absolute(path))):
        if shadow.meetings in (None, lockstep.meetings):
            return like(path, f"/proc/self/fd/{shadow.descriptor}")
        drop_shadow(name)
    return path


@contextlib.contextmanager
def scratch_file(name: str) -> Iterator[str]:
    """A path of this rank's own, with the same last part. What has been opened there outlives it."""
    with directly():
        folder = tempfile.mkdtemp(prefix="halay-")
    try:
        yield os.path.join(folder, os.path.basename(name) or "file")
    finally:
        with directly():
            shutil.rmtree(folder)


def keep_shadow(name: str, descriptor: int) -> None:
    """It takes the descriptor over."""
    over = [key for key, shadow in list(_shadows.items()) if shadow.meetings not in (None, lockstep.meetings)]
    for key in (name, *over, *list(_shadows)[: 1 - _MOST_SHADOWS]):
        drop_shadow(key)
    _shadows[name] = _Shadow(descriptor, lockstep.meetings if lockstep.can_meet else None)


def move_shadow(source: str, target: str) -> None:
    if shadow := _shadows.pop(source, None):
        keep_shadow(target, shadow.descriptor)


def drop_shadow(name: str) -> None:
    if shadow := _shadows.pop(name, None):
        os.close(shadow.descriptor)
