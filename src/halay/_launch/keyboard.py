"""Reading the launcher's standard input for a rank 0 on another host."""

import contextlib
import os
import select
import threading
import time

from halay._launch.link import CHUNK_BYTES

_BACKGROUND_CHECK_SECONDS = 0.2


def pipe_from_input(launcher: int) -> int:
    """A pipe that gets what descriptor 0 does. That one may block, and the shell shares its mode with us."""
    reading, writing = os.pipe()
    threading.Thread(target=_copy, args=(launcher, writing), daemon=True).start()
    return reading


def _copy(launcher: int, pipe: int) -> None:
    with contextlib.suppress(OSError), open(pipe, "wb") as output:
        while True:
            select.select([0], [], [])
            if os.isatty(0) and _is_in_background(launcher):
                time.sleep(_BACKGROUND_CHECK_SECONDS)
                continue
            with contextlib.suppress(BlockingIOError):
                if not (data := os.read(0, CHUNK_BYTES)):
                    return
                output.write(data)
                output.flush()


def _is_in_background(launcher: int) -> bool:
    """After Ctrl-Z or `bg`, what is typed is for the shell."""
    with open(f"/proc/{launcher}/stat", "rb") as file:
        _, _, group, _, _, foreground, *_ = file.read().rpartition(b")")[2].split()
    return foreground not in (group, b"-1")
