"""Real launches on the hosts of tests/rig."""

import contextlib
import sys
from pathlib import Path

import psutil

from tests.launch.jobs import HALAY_RUN, read_until, run, started, wait_until

THREE = "node1.test,node2.test,node3.test"
TRAINING = [sys.executable, str(Path(__file__).with_name("training.py"))]
# A child, a grandchild in a session of its own, and an orphan. None of them heeds a signal.
FAMILY = """
trap '' INT TERM HUP
sh -c 'setsid sleep 600 & wait' &
(setsid sleep 600 &)
echo ready
exec sleep 601
"""


def run_on(rig, *arguments, host=None, before=(), **options):
    return run(*arguments, launcher=[*rig.prefix(host), *before, *HALAY_RUN], **options)


@contextlib.contextmanager
def running_on(rig, *arguments, ranks, before=(), **options):
    """A job whose ranks have all printed `ready`."""
    with started(*arguments, launcher=[*rig.prefix(), *before, *HALAY_RUN], **options) as job:
        read_until(job.stdout.fileno(), b"ready\n", ranks)
        yield job


def everywhere(rig):
    return [process for host in (None, *rig.hosts) for process in rig.processes(host)]


def wait_until_empty(rig):
    wait_until(lambda: not everywhere(rig))


def matching(rig, host, text):
    """The processes on `host` with `text` in their command line, parents first."""
    found = []
    for process in rig.processes(host):
        with contextlib.suppress(psutil.NoSuchProcess):
            if text in " ".join(process.cmdline()):
                found.append((len(process.parents()), process))
    return [process for _, process in sorted(found, key=lambda pair: pair[0])]


@contextlib.contextmanager
def replaced(cluster, host, path, other=None):
    """On `host` alone, `other` stands at `path`, or else that folder is empty."""
    cluster.run(["mount", *(["--bind", other] if other else ["-t", "tmpfs", "empty"]), path], host)
    try:
        yield
    finally:
        cluster.run(["umount", "--lazy", path], host)


@contextlib.contextmanager
def rewritten(path, text):
    before = path.read_text() if path.exists() else None
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    try:
        yield
    finally:
        path.unlink() if before is None else path.write_text(before)


def trained(hosts):
    """What the ranks of TRAINING print, given the host of each."""
    return [f"[{rank}]<stdout>:trained on {host} with {len(hosts)} ranks" for rank, host in enumerate(hosts)]


def sorted_lines(output):
    return sorted(output.decode().splitlines())
