"""Frees the threads of a Gloo group from waits that would never end.

When a connection closes, Gloo fails the messages that have yet to start, but forgets one that is half sent or half
received. Its thread waits on, and the group cannot be freed. Gloo has a method that ends such a wait, which torch does
not offer. So the message's buffer is found from the address at which the thread sleeps, and the method by its symbol.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

_THREAD_NAME = "pt_gloo_runloop"
_BUFFER = "4gloo9transport3tcp13UnboundBuffer"
_WORD = struct.Struct("P")
# A buffer begins with the address of its class's methods, and holds its condition variables within this many bytes.
_BUFFER_BYTES = 256


def list_threads() -> set[str]:
    try:
        return set(os.listdir("/proc/self/task"))
    except OSError:
        return set()


class GlooWorkers:
    def __init__(self, new_threads: set[str], count: int) -> None:
        """The group has `count` workers, which are among the threads that began while it was made."""
        self._candidates = new_threads
        self._count = count
        self._turns = itertools.count()

    def interrupt(self) -> None:
        """Only once all the group's connections are closed, so that nothing else can end a wait and free its buffer.

        The operations then end as if they had succeeded. Repeat it until they have: each call tries one direction.
        """
        with contextlib.suppress(OSError, AttributeError, ValueError):  # Another build of torch, or of the kernel.
            methods, aborts = _look_up_symbols()
            abort = aborts[next(self._turns) % len(aborts)]
            for thread in self._threads():
                if buffer := _find_awaited_buffer(thread, methods):
                    abort(ctypes.c_void_p(buffer))

    def _threads(self) -> list[str]:
        def named() -> Iterator[str]:
            for thread in self._candidates:
                with contextlib.suppress(OSError):
                    if Path(f"/proc/self/task/{thread}/comm").read_text().strip() == _THREAD_NAME:
                        yield thread

        # With more, another group was made at the same time, and nothing tells whose they are.
        threads = list(named())
        return threads if len(threads) == self._count else []


@functools.cache
def _look_up_symbols() -> tuple[int, list[Callable[[ctypes.c_void_p], object]]]:
    library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"), os.RTLD_NOLOAD)
    table = ctypes.addressof(ctypes.c_char.in_dll(library, f"_ZTVN{_BUFFER}E"))
    aborts = [getattr(library, f"_ZN{_BUFFER}13abortWait{direction}Ev") for direction in ("Recv", "Send")]
    return table + 2 * _WORD.size, aborts  # An object points past the table's two words of header.


def _find_awaited_buffer(thread: str, methods: int) -> int | None:
    # The number of a system call and its arguments, if the thread sleeps in one. A futex's fourth is its time limit,
    # and a worker has one only when it waits for a message.
    call = Path(f"/proc/self/task/{thread}/syscall").read_text().split()
    if len(call) < 5 or not int(call[4], 16) or (futex := int(call[1], 16)) < _BUFFER_BYTES:
        return None
    start = futex - futex % _WORD.size - _BUFFER_BYTES
    with open("/proc/self/mem", "rb", buffering=0) as memory:  # A bad address is an error here, and not a crash.
        offset = os.pread(memory.fileno(), _BUFFER_BYTES, start).rfind(_WORD.pack(methods))
    return None if offset < 0 else start + offset
