"""Where an agent or a switchboard tells what all the ranks of its job are doing. To connect is to ask.

The answer is a descriptor of memory. So it has any size, and a caller that doesn't read holds nothing up.
"""

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable, Sequence

from halay._diagnosis.account import JobAccount
from halay._diagnosis.sockets import connect, desk_name
from halay._diagnosis.survey import SURVEY_SECONDS
from halay._linux import memfd_create

# How long a switchboard waits for its agents, and a caller for a desk.
HOST_SECONDS = SURVEY_SECONDS + 1.5
DESK_SECONDS = HOST_SECONDS + 1.5
_TICK_SECONDS = 0.1


def encode(job: JobAccount) -> bytes:
    return json.dumps(job._asdict(), separators=(",", ":")).encode()


def answer(callers: Sequence[socket.socket], encoded: bytes) -> None:
    """It hangs up on them too."""
    with contextlib.suppress(OSError), open(memfd_create("accounts"), "wb") as file:
        file.write(encoded)
        file.flush()
        for caller in callers:
            with contextlib.suppress(OSError):
                caller.setblocking(False)
                socket.send_fds(caller, [b"!"], [file.fileno()])
    for caller in callers:
        caller.close()


def ask(job: str, is_called_off: Callable[[], object] = lambda: False) -> JobAccount | None:
    """None if there is no such desk, or it has closed. Raises TimeoutError if it is silent."""
    if (peer := connect(desk_name(job))) is None:
        return None
    deadline = time.monotonic() + DESK_SECONDS
    with peer.socket as connection, contextlib.suppress(ConnectionError):
        connection.settimeout(_TICK_SECONDS)
        while not is_called_off():
            try:
                _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
            except TimeoutError:
                if time.monotonic() > deadline:
                    raise
            else:
                return _read(descriptors[0]) if descriptors else None
    return None


def _read(descriptor: int) -> JobAccount:
    try:  # All callers share the file's position.
        return JobAccount.from_json(json.loads(os.pread(descriptor, os.fstat(descriptor).st_size, 0)))
    finally:
        os.close(descriptor)
