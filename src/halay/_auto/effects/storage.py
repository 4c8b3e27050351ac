"""Finds out which ranks see the same files, by trying. The lowest rank that sees a folder is the one to write there."""

import contextlib
import functools
import os
import re

from halay._auto.effects import names
from halay._auto.effects.originals import directly
from halay._auto.lockstep import lockstep
from halay._runtime import current

Mount = tuple[str, int]

has_several_hosts = False
# Whether this rank writes, given the mount on which each rank has a path.
_verdicts: dict[tuple[Mount, ...], bool] = {}
# The same for the folders that were tried. It is all that a rank can go by when it cannot ask the others.
_folders: dict[str, tuple[Mount, bool]] = {}


def survey() -> None:
    """Of the folders where scripts write most."""
    global has_several_hosts
    placement = current.require_session().placement
    has_several_hosts = placement.local_size < placement.size
    if has_several_hosts:
        for folder in (os.getcwd(), os.path.expanduser("~"), os.environ.get("TMPDIR") or "/tmp"):
            _probe(folder, tuple(lockstep.meet("the start of the script", mount_of(folder)) or ()))


def mount_of(name: str) -> Mount:
    if not has_several_hosts:
        return "", 0
    with directly():
        folder = _existing_folder(name)
        return names.nearest(folder, _mount_points()), os.stat(folder).st_dev


def is_mine(name: str, mounts: tuple[Mount, ...] = ()) -> bool:
    """Whether this rank is the one to write `name`. Every rank's mount may be given if all make this call."""
    if has_several_hosts and mounts:
        return _verdicts[mounts] if mounts in _verdicts else _probe(name, mounts)
    if lockstep.is_leader or not _folders:
        return lockstep.is_leader
    with directly():
        folder = names.nearest(_existing_folder(name), _folders)
    return _folders.get(folder) == (mount_of(name), True)


def refresh(name: str) -> None:
    """NFS remembers that a file was missing, until its folder is opened."""
    if has_several_hosts:
        with directly(), contextlib.suppress(OSError):
            os.close(os.open(_existing_folder(os.path.dirname(name)), os.O_RDONLY | os.O_DIRECTORY))


def _probe(name: str, mounts: tuple[Mount, ...]) -> bool:
    """Each rank leaves a mark, and looks for those of lower ranks. The names are new, so no cache knows them."""
    with directly():
        folder, mark = _existing_folder(name), f".halay-{os.urandom(8).hex()}"
        try:
            os.close(os.open(os.path.join(folder, mark), os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        except OSError:
            mark = ""
        try:
            notes = lockstep.follow_up("a probe", (folder, mark))
            marks = {rank: mark for rank, (_, mark) in notes.items()}
            lower = [rank for rank in marks if rank < lockstep.rank]
            is_first = not any(os.path.lexists(os.path.join(folder, marks[rank])) for rank in lower)
            lockstep.follow_up("a probe")
        finally:
            if mark:
                os.unlink(os.path.join(folder, mark))
        lockstep.follow_up("a probe")  # The script must not see a mark.
    if len(marks) < lockstep.size or not all(marks.values()):
        return lockstep.is_leader
    _folders[folder] = mounts[lockstep.rank], is_first
    if all(other == folder for other, _ in notes.values()):  # Two homes say nothing of the disk that they are on.
        _verdicts[mounts] = is_first
    return is_first


def _existing_folder(name: str) -> str:
    folder = os.path.realpath(name)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return folder


@functools.cache
def _mount_points() -> frozenset[str]:
    with open("/proc/self/mountinfo", errors="surrogateescape") as table:
        return frozenset(re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), row.split()[4]) for row in table)
