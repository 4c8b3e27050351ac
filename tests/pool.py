"""A job of real ranks that runs one test function after another."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing import connection
from pathlib import Path

import cloudpickle
import pytest

import halay.numpy as hvd
from tests.requirements import require_programs
from tests.rig.cluster import Cluster

ROOT = Path(__file__).parent.parent


class Pool:
    def __init__(self, size, environment=(), transport="memory"):
        self._cluster = contextlib.ExitStack()
        launch = [sys.executable, "-m", "halay", "run", "-np", str(size)]
        if transport != "memory":
            launch = _on_hosts(self._cluster, launch, size, transport)
        self._folder = tempfile.TemporaryDirectory(prefix="halay-pool-")
        address = f"{self._folder.name}/socket"
        self._log = Path(self._folder.name, "log")
        self._read_up_to = 0
        with connection.Listener(address, backlog=size) as listener, self._log.open("wb") as log:
            command = [*launch, sys.executable, "-m", __name__, address]
            env = os.environ | dict(environment)
            self._launcher = subprocess.Popen(
                command, cwd=ROOT, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            listener._listener._socket.settimeout(0.2)
            links, deadline = [], time.monotonic() + 60
            while len(links) < size:
                with contextlib.suppress(TimeoutError):
                    links.append(listener.accept())
                if self._launcher.poll() is not None or time.monotonic() > deadline:
                    self._launcher.terminate()
                    self._cluster.close()
                    raise RuntimeError(f"The job did not start:\n{self.new_output()}")
        self._ranks = {link: link.recv() for link in links}

    def run(self, function, arguments, seconds):
        """Call the function on every rank. Returns the failures, the earliest first."""
        task = cloudpickle.dumps((function, arguments))
        for link in self._ranks:
            link.send_bytes(task)
        waiting, failures = set(self._ranks), []
        deadline = time.monotonic() + seconds
        while waiting and (ready := connection.wait(waiting, max(0, deadline - time.monotonic()))):
            for link in ready:
                waiting.remove(link)
                try:
                    failure = link.recv()
                except EOFError:
                    failure = (time.monotonic(), "The process ended.")
                if failure:
                    failures.append((failure[0], f"--- rank {self._ranks[link]} ---\n{failure[1]}"))
                    deadline = min(deadline, time.monotonic() + 5)
        late = [f"--- rank {self._ranks[link]} did not finish in time ---" for link in waiting]
        return [text for _, text in sorted(failures)] + late

    def new_output(self):
        output = self._log.read_bytes()
        new, self._read_up_to = output[self._read_up_to :], len(output)
        return new.decode(errors="replace")

    def close(self, is_stuck=False):
        for link in self._ranks:
            link.close()
        if is_stuck:
            self._launcher.terminate()
        with self._cluster:
            self._launcher.wait(30)
        self._folder.cleanup()


def _on_hosts(stack, launch, size, transport):
    """Hosts of uneven size. Under MPI the ranks are dealt out in turn, so a host's are not neighbours."""
    if transport == "mpi":
        require_programs("mpirun.openmpi")
        launch = [*launch, "--mpi", "--tcp", "--binding-args=-bind-to none -map-by node -mca mpi_yield_when_idle 1"]
    slots = {2: (1, 1), 3: (2, 1)}.get(size, (size - size // 4 - 1, size // 4, 1))
    cluster = stack.enter_context(Cluster(len(slots), plain=transport == "mpi"))
    hosts = ",".join(f"{host}:{count}" for host, count in zip(cluster.hosts, slots, strict=True))
    return [*cluster.prefix(), *launch, "-H", hosts]


def serve(address):
    pytest.Config.fromdictargs(
        {}, ["--noconftest", "-p", "no:hypothesispytest"]
    )  # Makes failed asserts show their values.
    with connection.Client(address) as link, contextlib.suppress(EOFError):
        link.send(int(os.environ.get("HOROVOD_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]))
        while task := link.recv_bytes():
            failure = None
            try:
                function, arguments = pickle.loads(task)
                hvd.init()
                function(**arguments)
            except BaseException:
                failure = (time.monotonic(), traceback.format_exc())
            hvd.shutdown()
            link.send(failure)


if __name__ == "__main__":
    serve(sys.argv[1])
