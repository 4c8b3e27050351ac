"""The process that a local cluster lives by. It starts and stops nodes to match the record, and replaces dead ones.

It holds a lock, which is how others know that the cluster runs: a reboot leaves nothing stale. Its nodes die with it.
"""

import contextlib
import dataclasses
import json
import os
import select
import signal
import subprocess
import sys
import time

from halay._cluster import files, kit, store
from halay._cluster.errors import ClusterError, NotFoundError
from halay._cluster.local import etc, sandbox
from halay._cluster.local.layout import Allotment, Places, number_of
from halay._cluster.model import Cluster, Node, NodeState, Phase
from halay._linux import pidfd_open, pidfd_send_signal

_TICK_SECONDS = 0.2
# Long enough for an elastic job to see the node leave its list, after which its slots count as new.
_FIRST_PAUSE_SECONDS = 3.0
_LONGEST_PAUSE_SECONDS = 60.0


class Life:
    """One run of a node."""

    def __init__(self, cluster: Cluster, name: str, replacements: int = 0, pause: float = 0.0) -> None:
        self.node = Node(name, NodeState.STARTING, Allotment.of(cluster).address(name), replacements)
        self.deadline = float("inf")  # To replace it if it is dead, and to kill it if it is stopping.
        self.pause = pause
        self.process: subprocess.Popen[bytes] | None = None
        self._first_process: int | None = None  # As a descriptor.
        self._began = time.monotonic()
        self._log = Places(cluster.name).log(name)
        self._log_start = 0
        try:
            self._launch(cluster, name)
        except (OSError, ClusterError) as error:
            self._die(str(error))

    def advance(self) -> None:
        if self.process is None:
            return
        assert self.process.stdout is not None
        if self.process.poll() is not None:
            self._bury(self.process)
        elif self.node.state is NodeState.STARTING and select.select([self.process.stdout], [], [], 0)[0]:
            if self.process.stdout.readline() == b"ready\n":
                self._become(NodeState.RUNNING)
        elif time.monotonic() > self.deadline:
            self._signal(signal.SIGKILL)

    def stop(self, seconds: float) -> None:
        if self.node.state is not NodeState.STOPPING:
            # One that is starting may have no handler yet, and runs nothing of the user's.
            self.deadline = time.monotonic() + (seconds if self.node.state is NodeState.RUNNING else 0)
            self._become(NodeState.STOPPING)
            self._signal(signal.SIGTERM)

    def _launch(self, cluster: Cluster, name: str) -> None:
        command = sandbox.node_command(cluster, name)
        reader, writer = os.pipe()
        with open(reader, "rb") as news, open(self._log, "ab") as log:
            self._log_start = log.tell()
            with open(writer, "wb"):
                self.process = subprocess.Popen(
                    [*command, "--info-fd", str(writer), *sandbox.boot_command(cluster, name)],
                    env=sandbox.environment(cluster.spec.image.location),
                    stdout=subprocess.PIPE,
                    stderr=log,
                    pass_fds=[writer],
                )
            with contextlib.suppress(ValueError, ProcessLookupError):  # It has failed already.
                self._first_process = pidfd_open(json.loads(news.read())["child-pid"])

    def _signal(self, number: int) -> None:
        """bubblewrap passes no signal on. It ends after the node's first process, which ends after all others."""
        if self._first_process is not None:
            with contextlib.suppress(ProcessLookupError):
                pidfd_send_signal(self._first_process, number)

    def _bury(self, process: subprocess.Popen[bytes]) -> None:
        self._signal(signal.SIGKILL)  # In case that it was bubblewrap that was killed.
        process.communicate()
        if self._first_process is not None:
            os.close(self._first_process)
        self.process = self._first_process = None
        if self.node.state is not NodeState.STOPPING:
            code, said = process.returncode, ""
            with contextlib.suppress(OSError), open(self._log, "rb") as log:
                log.seek(max(self._log_start, os.fstat(log.fileno()).st_size - 500))
                said = " ".join(log.read().decode(errors="replace").split())
            cause = (
                "It was killed." if code in (-signal.SIGKILL, 128 + signal.SIGKILL) else f"It ended with code {code}."
            )
            self._die(said if said and self.node.state is NodeState.STARTING else cause)

    def _die(self, note: str) -> None:
        has_lasted = time.monotonic() - self._began > _LONGEST_PAUSE_SECONDS
        self.pause = min(max(_FIRST_PAUSE_SECONDS, 0 if has_lasted else 2 * self.pause), _LONGEST_PAUSE_SECONDS)
        self.deadline = time.monotonic() + self.pause
        self._become(NodeState.DEAD, note)
        with contextlib.suppress(OSError), open(self._log, "a") as log:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), f"dead, and to be replaced in {self.pause:g} s. {note}", file=log)

    def _become(self, state: NodeState, note: str = "") -> None:
        self.node = dataclasses.replace(self.node, state=state, note=note)


class Keeper:
    def __init__(self, name: str, lock: int) -> None:
        self._lock = lock
        self._cluster = store.read(name)
        self._places = Places(name)
        self._lives: dict[str, Life] = {}
        self._reported: list[Node] | None = None
        self._is_dismissed = False

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._dismiss)
        is_abandoned = False
        while True:
            is_abandoned |= self._read_record()
            self._match([] if self._is_dismissed else self._cluster.wanted_nodes)
            if not self._lives:
                break
            self._report()
            is_busy = any(life.node.state in (NodeState.STARTING, NodeState.STOPPING) for life in self._lives.values())
            time.sleep(_TICK_SECONDS / 10 if is_busy else _TICK_SECONDS)
        if is_abandoned:
            self._clear_away()

    def _dismiss(self, *_: object) -> None:
        self._is_dismissed = True

    def _read_record(self) -> bool:
        """Whether the command that was making or deleting the cluster has been killed."""
        try:
            cluster = store.read(self._cluster.name)
            is_abandoned = store.is_abandoned(cluster)
        except NotFoundError:
            self._dismiss()
            return False
        except (ClusterError, OSError):  # No reason to end a job.
            return False
        if cluster.id == self._cluster.id:
            self._cluster = cluster
        self._is_dismissed |= is_abandoned or cluster.id != self._cluster.id
        return is_abandoned

    def _match(self, wanted: list[str]) -> None:
        for name, life in list(self._lives.items()):
            life.advance()
            if name not in wanted:
                life.stop(kit.DRAIN_SECONDS + 5)
            if life.process is None and life.node.state is NodeState.STOPPING:
                del self._lives[name]
            elif life.process is None and time.monotonic() > life.deadline:
                self._lives[name] = Life(self._cluster, name, life.node.replacements + 1, life.pause)
        for name in wanted:
            if name not in self._lives and self._is_prepared(name):
                self._lives[name] = Life(self._cluster, name)

    def _is_prepared(self, name: str) -> bool:
        """The record changes a moment before the hostfile does."""
        with contextlib.suppress(OSError):
            return name in (self._places.mpi / "hostfile").read_text().split()
        return False

    def _report(self) -> None:
        nodes = [self._lives[name].node for name in sorted(self._lives, key=number_of)]
        if nodes != self._reported:
            with contextlib.suppress(OSError):  # The next tick tries again.
                hosts = [f"{node.name}:{self._cluster.spec.slots}" for node in nodes if node.state is NodeState.RUNNING]
                etc.write_discovery_script(self._places, hosts)
                files.replace(self._places.nodes, json.dumps([vars(node) for node in nodes]))
                self._reported = nodes

    def _clear_away(self) -> None:
        """A command that is at it too waits for the keeper's lock, so that must go first."""
        os.close(self._lock)
        with contextlib.suppress(ClusterError), store.operating_on(self._cluster.name) as cluster:
            if cluster.id == self._cluster.id and cluster.phase in (Phase.CREATING, Phase.DELETING):
                store.remove(cluster.name)


if __name__ == "__main__":  # With the cluster's name, and the descriptor of the lock.
    keeper = Keeper(sys.argv[1], int(sys.argv[2]))
    if os.fork():
        os._exit(0)
    os.chdir("/")
    keeper.run()
