"""A contestant's ranks between its turns."""

import signal
import socket
import threading
import time

import psutil

from halay._bench.contestants import Contestant, Role
from halay._bench.job import Job
from halay._bench.rank.__main__ import _lines, _wake_on_news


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


def test_the_end_of_the_connection_wakes_a_rank_whose_listener_has_not_stopped_yet():
    signals, lines = [], []
    previous = signal.signal(signal.SIGCONT, lambda *_: signals.append(1))
    benchmark, rank = socket.socketpair()
    listener = threading.Thread(target=lambda: lines.extend(_lines(rank)), daemon=True)
    try:
        benchmark.sendall(b"one\n" + b"2" * 100_000 + b"\nunfinished")
        _wake_on_news(rank)
        listener.start()
        deadline = time.monotonic() + 30
        while len(lines) < 2 or psutil.Process(listener.native_id).status() != psutil.STATUS_SLEEPING:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        benchmark.close()
        listener.join(30)
        while not signals:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    finally:
        benchmark.close()
        rank.close()
        signal.signal(signal.SIGCONT, previous)
    assert lines == [b"one", b"2" * 100_000]
