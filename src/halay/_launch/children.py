"""The processes of an agent's ranks: which still run, and which have had a signal from the agent."""

import os
import signal
import subprocess
from collections.abc import Callable, Collection

from halay._launch.processes import job_processes, send_signal


class Children:
    """Each leads a process group, which has what the rank has started, such as its data loaders."""

    def __init__(self) -> None:
        self.running: dict[int, int] = {}  # The rank of each process id.
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._signalled: set[int] = set()

    def add(self, rank: int, process: "subprocess.Popen[bytes]") -> None:
        self.running[process.pid], self._processes[process.pid] = rank, process

    def remove(self, pid: int, status: int) -> int:
        """Returns its rank."""
        self._processes.pop(pid).returncode = status
        return self.running.pop(pid)

    def reap(self, on_exit: Callable[[int, int], None]) -> bool:
        """Collect those that have ended, and adopted orphans. Return whether any child is left.

        `on_exit` gets a rank's process id and status.
        """
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid in self.running:
                on_exit(pid, os.waitstatus_to_exitcode(status))

    def of_ranks(self, ranks: Collection[int]) -> set[int]:
        return {pid for pid, rank in self.running.items() if rank in ranks}

    def was_told_to_end(self, pid: int) -> bool:
        return pid in self._signalled

    def signal_groups(self, number: int) -> None:
        send_signal(number, [-pid for pid in self.running])

    def ask_to_end(self, number: int) -> None:
        """As a terminal would."""
        self._signalled.update(self.running)
        self.signal_groups(number)
        self.signal_groups(signal.SIGCONT)

    def terminate_all(self, spared: Collection[int]) -> None:
        """Every process of the job that has had no signal yet, except `spared` and their descendants."""
        self._signal(signal.SIGTERM, job_processes(os.getpid(), except_under=spared) - self._signalled)

    def kill_ranks(self, spared: Collection[int]) -> None:
        self._signal(signal.SIGKILL, self.running.keys() - spared)

    def kill_all(self, spared: Collection[int]) -> None:
        self._signal(signal.SIGKILL, job_processes(os.getpid(), except_under=spared))

    def _signal(self, number: int, pids: set[int]) -> None:
        self._signalled |= pids
        send_signal(number, pids)
