"""A real `halay console` on the rig's login machine, from which no packet can leave, and a client for its API."""

import contextlib
import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tests.rig.cluster import wait_until

HALAY = str(Path(sys.executable).with_name("halay"))
_CLONE_NEWNET = 0x40000000


class Console:
    def __init__(self, rig, folder):
        self.rig = rig
        self.home = folder / "halay"
        self.storage = folder / "storage"
        self.storage.mkdir()
        self.process = None
        self.environment = os.environ | {"HALAY_HOME": str(self.home), "KUBECONFIG": str(folder / "no-kubeconfig")}
        self._errors = folder / "console.err"
        self._network = rig.path("/proc/1/ns/net")
        # Each thread has a network namespace of its own choosing.
        self.inside = ThreadPoolExecutor(100, initializer=self._enter_network)
        self._client = httpx.Client(trust_env=False, timeout=150, limits=httpx.Limits(max_keepalive_connections=0))

    def start(self, *options, port=0):
        command = [*self.rig.prefix(), HALAY, "console", "--port", str(port), *options]
        with open(self._errors, "a") as errors:
            self.process = subprocess.Popen(
                command,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        said = "".join(self.process.stdout.readline() for _ in range(5))
        match = re.search(r"(http://\S+:(\d+))/#token=(\S+)", said)
        assert match, said + self.errors
        self.link, self.url, self.port, self.token = match[0], match[1], int(match[2]), match[3]
        return self

    def end(self, number=signal.SIGINT):
        self.process.send_signal(number)
        self.process.communicate(timeout=60)
        return self.process.returncode

    def close(self):
        if self.process and self.process.poll() is None:
            self.end(signal.SIGKILL)
        self.inside.shutdown(wait=False)

    @property
    def errors(self):
        return self._errors.read_text() if self._errors.exists() else ""

    def hold_creates(self):
        """Call it before `start`. Each create then stays Creating until the file that this returns is written.

        That file holds shell commands to run first, such as `exit 1`.
        """
        gate, program = self.home.with_name("gate"), self.home.with_name("programs") / "ssh-keygen"
        program.parent.mkdir()
        real = shutil.which("ssh-keygen")
        program.write_text(f'#!/bin/sh\nuntil [ -s {gate} ]; do sleep 0.05; done\n. {gate}\nexec {real} "$@"\n')
        program.chmod(0o755)
        self.environment["PATH"] = f"{program.parent}:{self.environment['PATH']}"
        return gate

    def halay(self, *arguments, **variables):
        command = [*self.rig.prefix(), HALAY, *arguments]
        return subprocess.run(command, env=self.environment | variables, capture_output=True, text=True, timeout=120)

    def fetch(self, method, url, **options):
        """With no token."""
        return self.inside.submit(self._client.request, method, url, **options).result()

    def begin(self, method, path, body=None, headers=(), **options):
        """A future of the response."""
        headers = {"Authorization": f"Bearer {self.token}", **dict(headers)}
        url = f"{self.url}/api/v1/{path}"
        return self.inside.submit(self._client.request, method, url, json=body, headers=headers, **options)

    def call(self, method, path, body=None, **options):
        """What a call that must succeed answers."""
        response = self.begin(method, path, body, **options).result()
        assert response.is_success, response.text
        return response.json() if response.content else None

    def refusal(self, method, path, body=None, **options):
        """The status, field and message of a call that must fail."""
        response = self.begin(method, path, body, **options).result()
        assert response.is_error and list(response.json()) == ["error"], response.text
        error = response.json()["error"]
        assert error.keys() == {"message", "field"}
        return response.status_code, error["field"], error["message"]

    def create(self, name="demo", nodes=1, **more):
        request = {"name": name, "nodes": nodes, "shm_size": "256M", "mounts": [str(self.storage)], **more}
        return self.call("POST", "clusters", request)

    def states(self):
        return {cluster["name"]: cluster["state"] for cluster in self.call("GET", "clusters")["clusters"]}

    def kill_cluster(self):
        """As a reboot does. Nodes die with their keeper."""
        (keeper,) = self.processes("halay._cluster.local.keeper")
        keeper.kill()
        wait_until(lambda: not self.processes("/etc/halay/boot.py") and not self.processes("/job.py"), "the nodes' end")

    def wait_for_job(self, condition, name="demo"):
        def look():
            job = self.call("GET", f"clusters/{name}/job")["job"]
            return job if condition(job) else None

        return wait_until(look, "the job", 120)

    def processes(self, word):
        """Those in the rig's network, and so also those in nodes, whose command line has the word."""
        network, found = os.readlink(self._network), []
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                if pid != os.getpid() and os.readlink(f"/proc/{pid}/ns/net") == network:
                    process = psutil.Process(pid)
                    found += [process] * any(word in part for part in process.cmdline())
        return found

    def _enter_network(self):
        with open(self._network) as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "cannot enter the rig's network")
