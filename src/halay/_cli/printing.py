"""A command's result, on standard output."""

import os
import signal
import sys

from halay._errors import notice


def print_result(text: str) -> int:
    """Returns the command's exit code."""
    if sys.stdout is None:  # As after `>&-`.
        return 0
    try:
        sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python would try again when it exits.
        if isinstance(error, BrokenPipeError):  # As after `| head`.
            return 128 + signal.SIGPIPE
        notice(f"cannot write the output: {error.strerror}.")
        return 1
    return 0
