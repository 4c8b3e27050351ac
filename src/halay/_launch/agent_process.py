"""Starts the process of an agent or a switchboard. It imports little, so that an agent can get a head start."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Collection, Iterator

# The agent needs only the standard library and this copy of Halay. Without `site` it starts sooner, and with what it
# imports kept from the collector it starts and ends sooner.
_BOOTSTRAP = (
    "import gc, sys; gc.disable(); sys.path.append(sys.argv[1]); from halay._launch.{} import main; gc.freeze(); "
    "gc.enable(); main(int(sys.argv[2]))"
)
_PACKAGES = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_USUAL = "agent"

_ahead: list[tuple[socket.socket, "subprocess.Popen[bytes]"]] = []


@contextlib.contextmanager
def head_start() -> Iterator[None]:
    """Let the agent of a job on this host do its imports while the launcher does its own."""
    try:
        with contextlib.suppress(OSError):  # A job tries again, and then explains it.
            _ahead.append(start(_USUAL))
        yield
    finally:
        _dismiss()


def start(module: str, keep: Collection[int] = ()) -> tuple[socket.socket, "subprocess.Popen[bytes]"]:
    """The link to a process that runs the `main` of this module below `halay._launch`, and inherits `keep`."""
    if _ahead and module == _USUAL and not keep:
        return _ahead.pop()
    _dismiss()
    _fill_standard_descriptors()
    link, far_end = socket.socketpair()
    link.settimeout(None)  # Whatever default the calling program has set.
    with far_end:
        return link, subprocess.Popen(
            [sys.executable, "-SP", "-c", _BOOTSTRAP.format(module), _PACKAGES, str(far_end.fileno())],
            stdin=subprocess.DEVNULL if _is_in_background() else None,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=[far_end.fileno(), *keep],
            start_new_session=True,
        )


def _dismiss() -> None:
    """It has had no order, so it has started nothing."""
    if _ahead:
        link, process = _ahead.pop()
        with link, process:
            process.kill()


def _fill_standard_descriptors() -> None:
    """After `<&-` or `>&-`, the link would get the closed descriptor's number and be taken for it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _is_in_background() -> bool:
    """Ranks are outside the terminal's job control, so nothing else keeps them from the shell's input."""
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:
        return False
