"""The process in which a cluster is changed. It reads a pickled call, and writes the pickled result or error.

A thread cannot be interrupted. This process can, and the operation then takes back what is half made.
"""

import contextlib
import os
import pickle
import signal
import sys

from halay._cluster.errors import ClusterError


def _leave(number: int, _: object) -> None:
    signal.signal(number, lambda *_: None)  # Taking back must not be interrupted in turn.
    sys.exit(128 + number)


def main() -> None:
    answers = os.dup(1)
    os.dup2(2, 1)  # Whatever a library prints must stay out of the answer.
    call = pickle.load(sys.stdin.buffer)
    signal.signal(signal.SIGTERM, _leave)
    answer: tuple[object, object]
    try:
        answer = call(), None
    except ClusterError as error:
        answer = None, error
    with contextlib.suppress(BrokenPipeError), open(answers, "wb") as file:  # The console may have been killed.
        pickle.dump(answer, file)


if __name__ == "__main__":
    main()
