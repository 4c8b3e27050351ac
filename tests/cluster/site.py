"""A user's machine for tests of `halay cluster`: an empty HALAY_HOME, and a folder to mount."""

import contextlib
import json
import os
import shutil
import sys
from pathlib import Path

import psutil

from tests.launch.jobs import clean_environment, living, run, started, wait_until
from tests.requirements import require_command, require_programs


def require_local_clusters():
    require_programs("ssh", "ssh-keygen", "sshd")
    sandbox = ["bwrap", "--unshare-pid", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
    require_command(sandbox, "bubblewrap cannot make a sandbox here")


class Site:
    """`prefix` goes before each command, as to run it on a host of the rig or as another user."""

    def __init__(self, folder, prefix=()):
        # Quotes, spaces and % mean something to shells and to ssh.
        self.home, self.storage = folder / 'it\'s 100% "state"', folder / "my data"
        self.storage.mkdir()
        self.prefix = list(prefix)
        self._seen = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        processes = self.processes()
        shutil.rmtree(self.home, ignore_errors=True)  # A keeper ends with its record.
        try:
            wait_until(lambda: not living(processes))
        finally:
            for process in living(processes):
                process.kill()

    @contextlib.contextmanager
    def start(self, *arguments, **options):
        with started(*map(str, arguments), **self._options() | options) as process:
            yield process

    def run(self, *arguments, **options):
        done = run(*map(str, arguments), **self._options() | options)
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        return done

    def output(self, *arguments, **options):
        done = self.run(*arguments, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def create(self, name, *flags):
        return json.loads(self.output("create", name, "--mount", self.storage, "--json", *flags))

    def show(self, name):
        return json.loads(self.output("show", name, "--json"))

    def shell(self, name, script, node=0):
        return self.output("exec", name, "--node", node, "--", "sh", "-ec", script)

    def keepers(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_keeper = "halay._cluster.local.keeper" in process.cmdline()
                if is_keeper and process.environ().get("HALAY_HOME") == str(self.home):
                    found.append(process)
        return found

    def processes(self):
        """All that are alive of those that have been seen in its clusters."""
        for keeper in self.keepers():
            with contextlib.suppress(psutil.Error):
                self._seen.update([keeper, *keeper.children(recursive=True)])
        return living(self._seen)

    def command_lines(self):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                found.append(" ".join(process.cmdline()))
        return found

    def first_process(self, node):
        (sandbox,) = (child for keeper in self.keepers() for child in keeper.children() if node in child.cmdline())
        return sandbox.children()[0]

    def clusters_on_disk(self):
        return sorted(path.name for path in self.home.glob("clusters/*"))

    def _options(self):
        launcher = [*self.prefix, sys.executable, "-m", "halay", "cluster"]
        return {"launcher": launcher, "env": clean_environment(HALAY_HOME=os.fspath(self.home)), "cwd": "/"}


def pretending(*steps):
    """A prefix that takes these steps of pretend.py in a mount namespace of its own."""
    require_command(["unshare", "--mount", "true"], "changing mounts and users needs root")
    return ["unshare", "--mount", sys.executable, str(Path(__file__).with_name("pretend.py")), *map(str, steps), "--"]
