"""init() and shutdown(), again and again in one process."""

import gc
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest

import halay.numpy as hvd


def use_everything(number, timeline):
    hvd.init()
    if timeline:
        hvd.start_timeline(str(timeline))
    pair = hvd.add_process_set([0, hvd.size() - 1])
    if pair.included():
        hvd.allreduce(np.ones(3), name=f"call {number}", process_set=pair)
    assert hvd.synchronize(hvd.allreduce_async(np.ones(100_000), op=hvd.Sum))[-1] == hvd.size()
    sent = hvd.send_async(np.ones(3), (hvd.rank() + 1) % hvd.size())
    hvd.recv(np.ones(3))
    hvd.synchronize(sent)
    hvd.barrier()
    hvd.shutdown()


def holdings():
    """The least of a few looks, as a thread that has been joined may still be listed."""
    process, looks = psutil.Process(), []
    for _ in range(5):
        time.sleep(0.01)
        shared = Path("/proc/self/maps").read_text().count("memfd:")
        counts = process.num_fds(), process.num_threads(), len(process.children()), shared
        looks.append(dict(zip(("descriptors", "threads", "children", "mappings"), counts, strict=True)))
    return Counter({kind: min(look[kind] for look in looks) for kind in looks[0]})


def assert_no_growth(times, timeline=None):
    """Memory is left to the caller, who gets its growth in Python's blocks and in bytes."""
    measures = []
    for part in range(2):
        for number in range(times):
            use_everything(part * times + number, timeline)
        held = holdings()
        gc.collect()
        measures.append((held, sys.getallocatedblocks(), psutil.Process().memory_info().rss))
    before, after = measures
    # The agent connects to a rank's heartbeat once, at its own time.
    assert not after[0] - before[0] - Counter(descriptors=1)
    return after[1] - before[1], after[2] - before[2]


@pytest.mark.ranks(3)
def test_no_descriptor_thread_or_mapping_is_left():
    assert_no_growth(3)


@pytest.mark.slow
@pytest.mark.ranks(3)
@pytest.mark.transports
def test_nor_on_several_hosts_or_with_a_timeline(tmp_path):
    assert_no_growth(4, tmp_path / "trace.json")


@pytest.mark.slow
@pytest.mark.ranks(3)
def test_memory_does_not_grow():
    blocks, size = assert_no_growth(300)
    assert blocks < 300 and size < 1 << 20
