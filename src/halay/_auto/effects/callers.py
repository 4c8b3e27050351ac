"""Tells from the stack on whose behalf a call is made: the script's, or that of a library's own housekeeping."""

import enum
import functools
import os
import sys
import sysconfig
import weakref
from collections.abc import Iterator
from types import FrameType

# They keep caches that several processes may share, or files that belong to one process. So does any import.
_HOUSEKEEPERS = (
    "_frozen_importlib", "importlib._bootstrap", "py_compile", "ctypes", "platform", "coverage",
    "multiprocessing.util", "multiprocessing.heap", "multiprocessing.connection", "multiprocessing.resource_tracker",
    "torch._inductor", "torch._dynamo", "torch._functorch", "torch.utils.cpp_extension", "torch.distributed.elastic",
    "triton", "numba", "cupy", "jax", "deepspeed.ops", "tensorflow.python.autograph", "matplotlib.font_manager",
    "matplotlib.texmanager", "joblib.externals", "joblib._memmapping_reducer", "joblib.memory", "datasets.load",
    "datasets.builder", "datasets.arrow_writer", "transformers.dynamic_module_utils", "wandb",
    "halay._engine", "halay._transport", "halay._runtime", "halay._diagnosis", "halay._control",
)  # fmt: skip
_STANDARD = (os.path.join(sysconfig.get_path("stdlib"), ""), "<frozen ")
_HALAY = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), "")

# The file locks that libraries hold now. Another rank may be waiting for one, and so could not come to a meeting.
locks: "weakref.WeakKeyDictionary[object, str]" = weakref.WeakKeyDictionary()


class _Author(enum.Enum):
    SCRIPT = enum.auto()
    LIBRARY = enum.auto()
    HOUSEKEEPER = enum.auto()
    PLUMBING = enum.auto()  # The standard library, filelock and Halay, which act for their caller.


def is_housekeeping() -> bool:
    for module, author in _callers():
        if author is _Author.SCRIPT:
            return False
        if author is _Author.HOUSEKEEPER or (locks and module.partition(".")[0] in list(locks.values())):
            return True
    return False


def calling_library() -> str:
    """The package that has made this call, or "" if the script has."""
    for module, author in _callers():
        if author is not _Author.PLUMBING:
            return "" if author is _Author.SCRIPT else module.partition(".")[0]
    return "threading"


def fingerprint() -> int:
    """The same on ranks that are at the same line, reached through the same calls."""
    return hash(tuple(frame.f_lineno or 0 for frame in _frames()))


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame:
        yield frame
        frame = frame.f_back


def _callers() -> Iterator[tuple[str, _Author]]:
    for frame in _frames():
        module = str(frame.f_globals.get("__name__"))
        yield module, _author(module, frame.f_code.co_filename)


@functools.lru_cache(maxsize=4096)
def _author(module: str, file: str) -> _Author:
    if module == "__main__":
        return _Author.SCRIPT
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    if not is_installed and not file.startswith((*_STANDARD, _HALAY)):
        return _Author.SCRIPT
    if module.partition(".")[0] == "filelock":
        return _Author.PLUMBING
    if any(module == name or module.startswith((f"{name}.", f"{name}_")) for name in _HOUSEKEEPERS):
        return _Author.HOUSEKEEPER
    return _Author.LIBRARY if is_installed and not file.startswith(_HALAY) else _Author.PLUMBING
