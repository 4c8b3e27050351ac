"""`tempfile`. The script's temporary files are files like any other, and a library's belong to each rank."""

import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from halay._auto.effects import callers, names, single
from halay._auto.effects.originals import directly, is_direct, replace
from halay._auto.lockstep import lockstep

_PRUNED_EVERY = 4096


def install() -> None:
    replace(tempfile, "_get_candidate_names", _agree_on_names)
    replace(tempfile, "_get_default_tempdir", _find_folder)
    replace(tempfile, "_mkstemp_inner", _make_file)
    replace(tempfile, "mkdtemp", _make_folder)
    # It took `os.unlink` as a default argument when it was imported.
    for method in vars(vars(tempfile)["_TemporaryFileCloser"]).values():
        if defaults := getattr(method, "__defaults__", None):
            method.__defaults__ = tuple(os.unlink if callable(value) else value for value in defaults)
    lockstep.when_leaving(_remove_private)


def _is_common() -> bool:
    return single.can_share() and not callers.calling_library()


def _agree_on_names(original: Callable[[], Iterator[str]]) -> Iterator[str]:
    if not _is_common():
        return original()
    draw = functools.partial(next, original())
    return iter(lambda: single.share("naming a temporary file", draw, otherwise=draw, reads=True), None)


def _find_folder(original: Callable[..., str], *args: Any) -> str:
    with directly():
        return original(*args)


def _make_file(original: Callable[..., tuple[int, Any]], folder: Any, *args: Any) -> tuple[int, Any]:
    if is_direct() or _is_common():
        return original(folder, *args)
    with directly():
        descriptor, path = original(names.translate(folder), *args)
    _keep_private(path)
    return descriptor, path


def _make_folder(original: Callable[..., Any], suffix: Any = None, prefix: Any = None, dir: Any = None) -> Any:
    if is_direct() or _is_common():
        return original(suffix, prefix, dir)
    with directly():
        path = original(suffix, prefix, names.translate(dir))
    _keep_private(path)
    return path


def _keep_private(path: Any) -> None:
    names.private.add(names.absolute(path))
    if len(names.private) % _PRUNED_EVERY == 0:
        with directly():
            names.private.difference_update([name for name in list(names.private) if not os.path.lexists(name)])


def _remove_private() -> None:
    for name in list(names.private):
        names.remove_private(name)
