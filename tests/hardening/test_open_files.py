"""Under any limit on open files, a job either works or fails with the cause and the fix."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from halay._config import RENDEZVOUS_VARIABLE, SECRET_VARIABLE, Placement, read_settings
from halay._control.client import meet
from tests.hardening.scripts import ranks
from tests.launch.jobs import HALAY_RUN, output_of, python, run, started

_SHORT_OF_FILES = """
import contextlib, resource, numpy as np, halay.numpy as hvd
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
held = []
with contextlib.suppress(OSError):
    while rank == 1:
        held.append(os.dup(0))
for descriptor in held[: int(sys.argv[1])]:
    os.close(descriptor)
hvd.init()
hvd.synchronize(hvd.allreduce_async(np.ones(1)))
hvd.recv(np.ones(1), 0) if rank else hvd.send(np.ones(1), 1)
"""


def run_limited(limit, *arguments):
    return run(*arguments, launcher=["sh", "-c", f'ulimit -n {limit}; exec "$@"', "sh", *HALAY_RUN])


def sweep(attempt, values):
    """Up to the third success in a row."""
    outcomes = []
    for value in values:
        result = attempt(value)
        verdict = b"\n".join(result.stderr.lower().splitlines()[-4:])
        assert result.returncode == 0 or (b"open files" in verdict and b"ulimit -" in verdict), (value, result.stderr)
        outcomes.append(result.returncode == 0)
        if outcomes[-3:] == [True] * 3:
            break
    assert outcomes[-3:] == [True] * 3 and not outcomes[0]


def test_a_meeting_that_has_no_room_for_all_its_ranks_ends():
    server = """
import os, resource, sys
from halay._control.server import Rendezvous
server = Rendezvous("secret", name=sys.argv[1])
resource.setrlimit(resource.RLIMIT_NOFILE, (os.dup(0) + 1 + int(sys.argv[2]),) * 2)
server.start()
print(flush=True)
sys.stdin.read()
"""

    def attend(name, rank):
        variables = {RENDEZVOUS_VARIABLE: name, SECRET_VARIABLE: "secret", "HOROVOD_START_TIMEOUT": "30"}
        with meet(read_settings(variables | Placement(rank, 2).as_environment()), (0, 1), "init()") as memory:
            os.close(memory)

    # Room for no rank, and for both ranks but not their memory.
    for room in ("0", "2"):
        name = f"halay-{os.urandom(12).hex()}"
        with started(name, room, launcher=[sys.executable, "-c", server], stdin=subprocess.PIPE) as process:
            assert process.stdout.readline()
            with ThreadPoolExecutor() as threads:
                for outcome in [threads.submit(attend, name, rank) for rank in (0, 1)]:
                    assert "too many open files where this host's ranks meet" in str(outcome.exception())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "limits"), [(["-np", "4"], range(5, 60)), (["-np", "2", "--min-np", "2"], range(60, 99))]
)
def test_every_hard_limit(flags, limits):
    def attempt(limit):
        result = run_limited(limit, *flags, "--profile", *ranks())
        assert result.returncode or output_of(1, result.stdout) == [f"sum {flags[1]}".encode()]
        return result

    sweep(attempt, limits)


@pytest.mark.slow
def test_a_rank_whose_script_leaves_it_few():
    sweep(lambda left: run("-np", "2", *python(_SHORT_OF_FILES), str(left)), range(30))
