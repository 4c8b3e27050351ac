"""Calls that make, move, remove and unpack files. One that makes many changes takes one meeting for all."""

import os
import shutil
from typing import Any

from halay._auto.effects import names
from halay._auto.effects.calls import make_single
from halay._auto.effects.originals import directly
from halay._auto.imports import when_imported


def install() -> None:
    for name in ("mkdir", "rmdir", "chmod", "chown", "lchown", "utime", "truncate", "mkfifo", "setxattr"):
        make_single(os, name, {"path": 0})
    for name in ("makedirs", "removedirs"):
        make_single(os, name, {"name": 0})
    for name in ("remove", "unlink"):
        make_single(os, name, {"path": 0}, otherwise=lambda _, path: names.drop_shadow(names.absolute(path)))
    for owner, name in ((os, "rename"), (os, "replace"), (shutil, "move")):
        make_single(owner, name, {"src": 0, "dst": 1}, otherwise=_move_shadow)
    make_single(os, "symlink", {"dst": 1})
    make_single(os, "link", {"dst": 1}, {"src": 0})
    for name in ("copy", "copy2", "copyfile", "copytree", "copymode", "copystat"):
        make_single(shutil, name, {"dst": 1}, {"src": 0}, otherwise=lambda _, target: target)
    make_single(shutil, "rmtree", {"path": 0})
    make_single(shutil, "make_archive", {"base_name": 0}, {"root_dir": 2})
    make_single(shutil, "unpack_archive", {"extract_dir": 1}, {"filename": 0}, default=".")
    when_imported("zipfile", lambda module: make_single(module.ZipFile, "extractall", {"path": 1}, default="."))
    when_imported("tarfile", lambda module: make_single(module.TarFile, "extractall", {"path": 1}, default="."))


def _move_shadow(_: Any, source: Any, target: Any) -> Any:
    if names.is_private(names.absolute(source)) and os.path.isfile(source):
        with directly():
            descriptor = os.open(source, os.O_RDONLY)
        names.keep_shadow(names.absolute(target), descriptor)
    else:
        names.move_shadow(names.absolute(source), names.absolute(target))
    return target
