"""Memory and CPU use."""

import gc
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import halay.numpy as hvd

MIB = 1 << 20


def memory(field):
    (line,) = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field)]
    return int(line.split()[1]) * 1024


@pytest.mark.ranks(2, 5)
@pytest.mark.parametrize("view", ["contiguous", "strided"])
def test_an_allreduce_in_place_needs_at_most_8_mib(view):
    data = np.ones((2048, 8192), np.float32)
    operand = data if view == "contiguous" else data[:, 1:]
    hvd.shutdown()
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = memory("VmRSS")
    hvd.init()
    hvd.allreduce_(operand, op=hvd.Sum)
    hvd.synchronize(hvd.allreduce_async_(operand))
    assert memory("VmHWM") - before <= 8 * MIB
    assert operand.min() == operand.max() == hvd.size()


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_memory_does_not_grow_over_100_000_calls():
    data, strided = np.ones(16), np.ones(16)[::2]

    def work(first, count):
        for index in range(first, first + count):
            hvd.allreduce_(data, name=f"step {index}")
            if index % 10 == 0:
                hvd.synchronize(hvd.allreduce_async(strided, name=f"async {index}"))
                hvd.allreduce_async(data.copy(), name=f"forgotten {index}")
                hvd.allgather(np.ones((1, index % 1000), np.uint8))
                hvd.broadcast_object(index)
        gc.collect()

    work(0, 20_000)
    before = memory("VmRSS")
    work(20_000, 100_000)
    assert memory("VmRSS") - before < MIB


@pytest.mark.ranks(2)
def test_an_idle_rank_never_wakes():
    hvd.synchronize(hvd.allreduce_async(np.ones(1)))
    time.sleep(0.2)

    def wakes():
        return {t: psutil.Process(t.native_id).num_ctx_switches() for t in threading.enumerate() if t.name == "halay"}

    before = wakes()
    time.sleep(1)
    assert before and wakes() == before


@pytest.mark.ranks(2)
def test_a_long_wait_sleeps():
    if hvd.rank() == 1:
        time.sleep(1)
    before = time.process_time()
    hvd.barrier()
    assert time.process_time() - before < 0.1


def test_a_job_on_one_host_loads_nothing_of_the_transport_between_hosts():
    script = """
import sys, halay.numpy as hvd
hvd.init()
hvd.allreduce(1.0)
hvd.add_process_set([0])
print([name for name in sys.modules if name.startswith("halay._transport.between")])
"""
    command = [sys.executable, "-m", "halay", "run", "-np", "2", sys.executable, "-c", script]
    assert subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.count("[]\n") == 2
