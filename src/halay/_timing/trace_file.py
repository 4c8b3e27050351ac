"""The timeline's file: a JSON array with one event on each line, which is whole again after every write."""

import contextlib
import errno
import fcntl
import json
import os
import stat
import weakref
from collections.abc import Iterator

from halay._errors import notice

_ORIGIN = "start_time_since_epoch_in_micros"
_END = b"\n]\n"
# Longer than any line.
_TAIL_BYTES = 16 * 1024
# The bytes that stand for two locks: one that every writer shares for as long as it lives, and one for each write.
_PRESENT, _WRITING = 0, 1


class TraceFile:
    """Several may add to one file, as the scribes of two generations do for a moment."""

    def __init__(self, path: str, origin: float, is_continued: bool = False) -> None:
        """`origin` is the timeline's zero, in seconds since the epoch. A file that is continued keeps its own.

        It raises ValueError if the file cannot be written, or holds something else.
        """
        self._path, self.origin = path, origin
        self.has_failed = False
        try:
            self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_CLOEXEC | os.O_NONBLOCK, 0o666)
            self.close = weakref.finalize(self, os.close, self._file)
            if not stat.S_ISREG(os.fstat(self._file).st_mode):
                raise OSError(0, "It is not a regular file")
            with self._writing():
                if is_shared := not is_continued and self._has_other_writers():
                    notice(f"another job is writing to {path}, so their calls will mix. Give each its own timeline.")
                if not ((is_continued or is_shared) and self._read_origin()):
                    if not self._is_replaceable():
                        raise ValueError(
                            f"{path} on {os.uname().nodename} is not a timeline, so it is not replaced by one. "
                            "Give the timeline another name, or delete that file."
                        )
                    header = {"ph": "M", "pid": 0, "name": "timeline", "args": {_ORIGIN: round(origin * 1e6)}}
                    os.ftruncate(self._file, 0)
                    self._write(b"[\n" + json.dumps(header).encode() + _END, 0)
                self._lock(fcntl.LOCK_SH, _PRESENT)
        except OSError as error:
            raise ValueError(
                f"cannot write the timeline to {path} on {os.uname().nodename}: {error.strerror}. "
                "Name a file in a folder that exists there and has room, and that you may write to."
            ) from None

    def add(self, lines: bytes) -> None:
        """Each line is an event, and ends with a newline. After a failure it warns, and adds nothing any more."""
        if self.has_failed or not lines:
            return
        try:
            with self._writing():
                end = self._find_end()
                try:
                    self._write(b",\n" + lines[:-1].replace(b"\n", b",\n") + _END, end)
                except OSError:
                    os.ftruncate(self._file, end + len(_END))
                    self._write(_END, end)
                    raise
        except OSError as error:
            self.has_failed = True
            notice(f"the timeline ends here, as {self._path} cannot be written: {error.strerror}. The job goes on.")

    def _find_end(self) -> int:
        """Of the last whole event. A writer may have been killed in the middle of the next."""
        start = max(0, os.fstat(self._file).st_size - _TAIL_BYTES)
        tail = os.pread(self._file, _TAIL_BYTES, start)
        if tail.endswith(_END):
            return start + len(tail) - len(_END)
        if (comma := tail.rfind(b",\n")) < 0:
            raise OSError(0, "Something else has changed it")
        os.ftruncate(self._file, start + comma)
        return start + comma

    def _write(self, data: bytes, position: int) -> None:
        view = memoryview(data)
        while view:
            written = os.pwrite(self._file, view, position)
            view, position = view[written:], position + written

    def _read_origin(self) -> bool:
        try:
            header = os.pread(self._file, 1024, 0).split(b"\n")[1]
            self.origin = json.loads(header.rstrip(b","))["args"][_ORIGIN] / 1e6
        except (ValueError, LookupError, TypeError):
            return False
        return True

    def _is_replaceable(self) -> bool:
        """Empty, or a trace of Halay's or Horovod's. A flag that lacks its value takes the script for one."""
        start = b"".join(os.pread(self._file, 1024, 0).split())
        return b'[{"ph"'.startswith(start) or (start.startswith(b"[{") and b'"ph":' in start)

    def _has_other_writers(self) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _PRESENT)
        except OSError as error:
            return error.errno in (errno.EAGAIN, errno.EACCES)
        return False

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        self._lock(fcntl.LOCK_EX, _WRITING)
        try:
            yield
        finally:
            self._lock(fcntl.LOCK_UN, _WRITING)

    def _lock(self, operation: int, byte: int) -> None:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.lockf(self._file, operation, 1, byte)
