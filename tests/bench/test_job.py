"""A contestant's ranks between its turns."""

import time

import psutil

from halay._bench.contestants import Contestant, Role
from halay._bench.job import Job


def test_one_that_polls_is_stopped_between_turns_and_still_ends_with_the_benchmark():
    job = Job(Contestant("busy", Role.PEER, "copy", ("allreduce",), "1", ("env",), polls=True), 1, 60)
    try:
        job.start()
        job.wait_until_ready()
        rank = psutil.Process(job._launcher.pid)
        for _ in range(3):
            (seconds,) = job.ask("time_allreduce", size=4, calls=1, batches=2)
            assert len(seconds) == 2
            deadline = time.monotonic() + 30
            while rank.status() != psutil.STATUS_STOPPED:
                assert time.monotonic() < deadline
                time.sleep(0.01)
        job._connections[0].close()  # As when the benchmark is killed.
        assert job._launcher.wait(30) == 1
    finally:
        job.close()
