"""Keeps a second job out of a checkpoint folder. It would resume from the first one's files, and delete them.

Each process that writes holds a shared lock, as an elastic job may have two for a moment. A job that starts must first
get that lock alone. The kernel drops it when its process ends, and a forked data loader doesn't inherit it.
"""

import contextlib
import errno
import fcntl
import os
import time
from pathlib import Path

# The last job may still be writing its final checkpoint.
_PATIENCE_SECONDS = 5.0


class Claim:
    """A file system may have no locks, or no room for the file. Then nobody is kept out."""

    def __init__(self, folder: Path, state_number: int) -> None:
        self.path = folder / f".state{state_number}.lock"
        self._is_held = False
        self._descriptor: int | None = None
        with contextlib.suppress(OSError):
            self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)

    def take_first(self) -> bool:
        """Whether no other job has the folder."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._lock(fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        self._is_held = self._lock(fcntl.LOCK_SH)
        return True

    def keep(self) -> None:
        self._is_held = self._is_held or self._lock(fcntl.LOCK_SH)

    def release(self) -> None:
        if self._is_held:
            self._lock(fcntl.LOCK_UN)
            self._is_held = False

    def close(self) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(self._descriptor)
        self._descriptor = None

    def _lock(self, operation: int) -> bool:
        """False only if another process is in the way."""
        try:
            if self._descriptor is not None:
                fcntl.lockf(self._descriptor, operation if operation == fcntl.LOCK_UN else operation | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.EAGAIN, errno.EACCES)
        return True
