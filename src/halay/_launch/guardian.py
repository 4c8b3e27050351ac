"""What a login runs: an agent, and a parent that ends the job's processes on this host if the agent is killed."""

import functools
import os
import signal
import sys
from collections.abc import Callable

from halay._launch import agent
from halay._launch.blame import describe_status
from halay._launch.channel import Channel
from halay._launch.processes import STOP_SIGNALS, SURVIVED_SIGNALS, adopt_orphans, job_processes, kill_all, send_signal


def main() -> None:
    guard(functools.partial(agent.serve, to_switchboard=True))


def guard(serve: Callable[[Channel], None]) -> None:
    reading, writing = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # A stray print must not get into the link.
    adopt_orphans()
    child = os.fork()
    if not child:
        os.setsid()
        serve(Channel(reading, writing))
        return
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, frame: send_signal(number, [child]))
    for number in SURVIVED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # The link stays open meanwhile, so the launcher returns only when nothing is left here.
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        kill_all(lambda: job_processes(os.getpid()))
        sys.exit(f"the agent {describe_status(status)}")
