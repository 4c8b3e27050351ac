"""`open` and `os.open`. A rank that isn't the writer gets a real file all the same, one with no name."""

import builtins
import contextlib
import errno
import fcntl
import io
import os
import re
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable
from typing import Any

from halay._auto.effects import callers, looking, names, single
from halay._auto.effects.originals import directly, is_direct, replace
from halay._auto.effects.outcome import Outcome
from halay._auto.lockstep import lockstep

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_WRITING_MODE = re.compile(r"[wax]\+?[bt]?|[wax][bt]\+|r\+[bt]?|r[bt]\+")
_MOST_COPIED_BYTES = 1 << 30

# The name and the flags behind each descriptor that the ranks have opened for writing at a meeting.
_shared: dict[int, tuple[str, int]] = {}


def install() -> None:
    replace(builtins, "open", _open)
    replace(io, "open", _open)
    replace(os, "open", _open_descriptor)
    replace(os, "close", _close_descriptor)


def copy_for_update(source: Any, target: Any) -> None:
    """Rank 0 will change the file at its own pace, so another rank cannot read that one."""
    if os.path.isfile(source):
        if os.path.getsize(source) > _MOST_COPIED_BYTES:
            advice = "Too large for each rank to update a copy (open it in mode 'r' if it is only read)"
            raise OSError(errno.EFBIG, advice, os.fspath(source))
        shutil.copyfile(source, target)


class _File(io.FileIO):
    """When it has closed on any rank, rank 0's file is complete, and every rank knows if its disk was full."""

    _failure: OSError | None = None
    _is_dropped = False

    def write(self, data: Any, /) -> int:
        self._failure = None
        try:
            return super().write(data)
        except OSError as error:
            self._failure = OSError(*error.args)  # Without the traceback, which would keep this file open.
            raise

    def close(self) -> None:
        try:
            if not self.closed:
                _close(self.fileno(), super().close, self._failure)
        except KeyboardInterrupt:
            if self._is_dropped:  # A finalizer swallows it, and a meeting is long enough for that to be likely.
                threading.Timer(0.01, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
            raise

    def _dealloc_warn(self, source: object, /) -> None:
        """The buffer calls it before `close` if the script has dropped the file without closing it."""
        self._is_dropped = True
        super()._dealloc_warn(source)  # type: ignore[misc]


def _open(
    original: Callable[..., Any],
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Any = None,
) -> Any:
    only_reads = mode in ("r", "rb", "rt")
    if is_direct() or (only_reads and names.are_plain()):
        return original(file, mode, buffering, encoding, errors, newline, closefd, opener)
    opener = opener or (lambda path, flags: os.open(path, flags, 0o666))
    is_binary = "b" in str(mode)
    is_valid = (encoding, errors, newline) == (None, None, None) if is_binary else buffering != 0
    if only_reads or not (lockstep.can_meet and is_valid and _WRITING_MODE.fullmatch(str(mode))):
        return original(file, mode, buffering, encoding, errors, newline, closefd, opener)
    # What `open` does, with a class of our own at the bottom.
    raw = _File(os.fspath(file) if names.is_path(file) else file, mode.replace("t", ""), closefd, opener)
    if buffering == 0:
        return raw
    try:
        size = buffering if buffering > 1 else max(io.DEFAULT_BUFFER_SIZE, getattr(raw, "_blksize", 0))
        buffer = io.BufferedRandom(raw, size) if "+" in mode else io.BufferedWriter(raw, size)
        if is_binary:
            return buffer
        text: Any = io.TextIOWrapper(buffer, encoding, errors, newline, buffering == 1 or raw.isatty())
    except BaseException:
        raw.close()
        raise
    text.mode = mode
    return text


def _open_descriptor(
    original: Callable[..., int], path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
) -> int:
    if is_direct() or not names.is_path(path) or (dir_fd is not None and not flags & _WRITES):
        return original(path, flags, mode, dir_fd=dir_fd)
    path = names.beneath(dir_fd, path)
    if flags & (os.O_DIRECTORY | os.O_PATH):  # So has O_TMPFILE.
        return original(names.translate(path), flags, mode)
    if not flags & _WRITES:
        return looking.open_for_reading(path, lambda target: original(target, flags, mode))
    if single.is_own_business([path]):
        return original(names.translate(path), flags, mode)
    descriptor = _open_for_writing(path, flags, lambda target: original(target, flags, mode))
    _forget(descriptor)  # It may have been closed from C.
    if lockstep.can_meet:
        name = names.absolute(names.translate(path))
        _shared[descriptor] = name, flags
        names.open_for_writing[name] += 1
        if flags & os.O_RDWR and callers.calling_library() in ("", "numpy"):  # A memory map outlives its descriptor.
            names.unsettled.add(name)
    return descriptor


def _open_for_writing(path: Any, flags: int, perform: Callable[[Any], int]) -> int:
    held: list[int] = []

    def pretend(target: Any) -> None:
        with directly():
            held.append(_stand_in(names.for_reading(target), flags))

    def pretend_alone(target: Any) -> None:
        if not held:
            pretend(target)
        if not flags & os.O_APPEND:
            names.keep_shadow(names.absolute(target), os.dup(held[0]))

    try:
        single.share(
            "opening a file",
            lambda target: held.append(perform(target)),
            [path],
            meanwhile=pretend,
            otherwise=pretend_alone,
            is_minor=bool(flags & os.O_APPEND),
        )
    except BaseException:
        with directly():
            for descriptor in held:
                os.close(descriptor)
        raise
    if not held:  # This rank's own host has refused.
        pretend(names.translate(path))
    return held[0]


def _stand_in(path: Any, flags: int) -> int:
    """/dev/null would not do: archives ask where they are in the file, and some writers read back."""
    with tempfile.TemporaryFile(buffering=0) as file:
        if flags & os.O_RDWR and not flags & os.O_TRUNC:
            copy_for_update(path, f"/proc/self/fd/{file.fileno()}")
        elif not flags & os.O_TRUNC:
            with contextlib.suppress(OSError):
                file.truncate(os.path.getsize(path))  # For a header that only an empty file gets.
        fcntl.fcntl(file, fcntl.F_SETFL, flags & os.O_APPEND)
        return os.dup(file.fileno())


def _close_descriptor(original: Callable[[int], None], fd: int) -> None:
    _close(fd, lambda: original(fd), None)


def _close(descriptor: int, close: Callable[[], None], failure: Exception | None) -> None:
    name, flags = _forget(descriptor)
    if not name or is_direct():
        return close()
    own = Outcome.of(close)
    # Only a file's last part is the same on hosts with different homes.
    place = f"closing {os.path.basename(name)}"
    leaders = single.share(
        place, lambda: own.error or failure, reads=True, is_anywhere=True, is_minor=bool(flags & os.O_APPEND)
    )
    own.unwrap()
    if leaders and not lockstep.is_leader:
        raise leaders


def _forget(descriptor: int) -> tuple[str, int]:
    name, flags = _shared.pop(descriptor, ("", 0))
    if name:
        names.open_for_writing[name] -= 1
        if names.open_for_writing[name] <= 0:
            del names.open_for_writing[name]
    return name, flags
