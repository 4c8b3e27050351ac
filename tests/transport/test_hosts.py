"""What only a job on several hosts has. The suites that every transport shares are marked `transports`."""

import gc
import socket
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

import halay.numpy as hvd

# The hosts have three ranks, one and one.
pytestmark = [pytest.mark.ranks(5), pytest.mark.transports("gloo", "mpi")]


def bytes_sent_by_this_host():
    rows = [line.split() for line in Path("/proc/self/net/dev").read_text().splitlines()[2:]]
    return sum(int(row[9]) for row in rows if row[0] != "lo:")


def test_ranks_know_their_places():
    hosts = hvd.allgather_object(socket.gethostname())
    neighbours = [rank for rank, host in enumerate(hosts) if host == socket.gethostname()]
    assert (hvd.local_rank(), hvd.local_size()) == (neighbours.index(hvd.rank()), len(neighbours))
    peers = [rank for rank, local in enumerate(hvd.allgather_object(hvd.local_rank())) if local == hvd.local_rank()]
    assert (hvd.cross_rank(), hvd.cross_size()) == (peers.index(hvd.rank()), len(peers))
    assert not hvd.is_homogeneous()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_host_sends_each_value_once(dtype):
    data = np.ones(4 << 20, dtype)
    hvd.barrier()
    before = bytes_sent_by_this_host()
    hvd.allreduce_(data)
    hvd.barrier()
    # The least for three hosts is 4/3 of the data.
    assert 1 < hvd.allreduce(np.array((bytes_sent_by_this_host() - before) / data.nbytes), op=hvd.Max) < 2.1


def test_a_float16_average_over_uneven_hosts_neither_overflows_nor_flushes():
    values = np.tile(np.array([65504, 2**-24, hvd.rank() * 3], np.float16), (9999, 1))
    for rows in (1, 9999):
        assert hvd.allreduce(values[:rows])[-1].tolist() == [65504, 2**-24, 6]
    assert hvd.allreduce(values, op=hvd.Sum, postscale_factor=0.125)[0, 0] == np.float16(65504 * 5 / 8)
    whole = np.arange(-100, 100, dtype=np.float16)
    expected = (5 * whole.astype(np.float32) * np.float32(0.19)).astype(np.float16)
    assert np.array_equal(hvd.allreduce(whole, op=hvd.Sum, postscale_factor=0.19), expected)


def test_large_calls_get_the_same_bits_however_they_arrive():
    arrays = list(np.random.default_rng(hvd.rank()).normal(size=(3, 300_001)).astype(np.float32))
    one_by_one = [hvd.allreduce(array) for array in arrays]
    if hvd.rank():
        handles = [hvd.allreduce_async(array, name=str(index)) for index, array in enumerate(arrays)]
    hvd.barrier()
    if not hvd.rank():
        handles = [hvd.allreduce_async(array, name=str(index)) for index, array in enumerate(arrays)]
    assert np.array_equal(list(map(hvd.synchronize, handles)), one_by_one)


def test_the_last_to_join_does_not_depend_on_the_clocks():
    with mock.patch("time.time_ns", return_value=time.time_ns() - hvd.rank() * 10**12):
        for _ in range(2 * (hvd.rank() == 3)):
            hvd.allreduce(1.0)
        assert hvd.join() == 3


def test_process_sets_within_and_across_hosts():
    for ranks in ([0, 1], [1, 2, 4], [2, 3], [3, 4], [4]):
        process_set = hvd.add_process_set(ranks)
        if process_set.included():
            assert hvd.allreduce(np.full(99_999, hvd.rank()), op=hvd.Sum, process_set=process_set)[-1] == sum(ranks)
            assert hvd.allgather([hvd.rank()], process_set=process_set).tolist() == ranks
            assert hvd.broadcast(hvd.rank(), ranks[-1], process_set=process_set) == ranks[-1]


def test_nothing_is_left_open_after_shutdown():
    def cycle():
        hvd.init()
        hvd.remove_process_set(hvd.add_process_set([1, 3, 4]))
        hvd.allreduce(np.arange(99_999))
        hvd.shutdown()
        gc.collect()
        process = psutil.Process()
        return process.num_fds(), process.num_threads(), threading.active_count()

    first = cycle()
    later = [cycle() for _ in range(4)]
    assert all(min(counts) <= count for count, counts in zip(first, zip(*later, strict=True), strict=True))
