"""System calls that `os` may lack.

Python has only those that the C library had where it was built, and conda's and uv's are built on a very old one.
"""

import os

_MFD_CLOEXEC = 1
# The C library has no functions for these before version 2.36. The numbers are the same on x86-64 and aarch64.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434


def memfd_create(name: str) -> int:
    """A file in memory, which is closed on exec."""
    if hasattr(os, "memfd_create"):  # That spares the launcher the import of ctypes.
        return os.memfd_create(name)
    return _call("memfd_create", name.encode(), _MFD_CLOEXEC)


def pidfd_open(pid: int) -> int:
    return _call("syscall", _PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _call("syscall", _PIDFD_SEND_SIGNAL, pidfd, number, None, 0)


def _call(function: str, *arguments: int | bytes | None) -> int:
    import ctypes

    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
