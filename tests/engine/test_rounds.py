"""The rules of rounds, through the NumPy binding."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import halay.numpy as hvd

pytestmark = [pytest.mark.ranks(2, 3), pytest.mark.transports]


def assert_usable():
    assert hvd.allreduce(np.ones(3), op=hvd.Sum).tolist() == [hvd.size()] * 3


def test_a_mismatch_raises_on_every_rank_and_writes_nothing():
    for reduce in (hvd.allreduce_, lambda x, name: hvd.synchronize(hvd.allreduce_async_(x, name=name))):
        for scale in (1, 1000):
            mine = np.full((2 * scale, 3) if hvd.rank() == 0 else (3, 2 * scale), hvd.rank())
            with pytest.raises(hvd.MismatchError, match='allreduce "w": rank 0') as caught:
                reduce(mine, name="w")
            assert f"({2 * scale}, 3)" in str(caught.value) and f"(3, {2 * scale})" in str(caught.value)
            assert (mine == hvd.rank()).all()
            assert_usable()


def test_different_collectives_are_a_mismatch():
    with pytest.raises(hvd.MismatchError, match="called allgather.*called allreduce"):
        (hvd.allgather if hvd.rank() == 0 else hvd.allreduce)(np.ones(2))
    with pytest.raises(hvd.MismatchError, match="root_rank 0.*root_rank 1"):
        hvd.broadcast_object("x", root_rank=hvd.rank())
    assert_usable()


def test_bad_input_on_one_rank_raises_on_all():
    size, good = hvd.size(), np.ones(hvd.size())
    for call, bad, good_arguments, error, text in [
        (hvd.allreduce, [np.ones(size, bool)], [good], ValueError, "bool tensor cannot be averaged"),
        (hvd.allreduce, [None], [good], TypeError, "not an array of plain values"),
        (hvd.allreduce_, [np.broadcast_to(1.0, size)], [good], ValueError, "read-only"),
        (hvd.allgather, [np.float64(1)], [good], ValueError, "0-d"),
        (hvd.reducescatter, [np.float64(1)], [good], ValueError, "0-d"),
        (hvd.broadcast, [good, size], [good, 0], ValueError, f"root_rank is {size}"),
        (hvd.alltoall, [good, [2] * size], [good, [1] * size], ValueError, "add up to"),
        (hvd.alltoall, [good, [1.0] * size], [good, [1] * size], ValueError, "integers"),
        (hvd.alltoall, [np.ones(size + 1)], [good], ValueError, "evenly"),
        (hvd.allreduce, [good, True, None, hvd.Compression.none, hvd.Sum], [good], ValueError, "only one"),
        (hvd.allreduce, [good, None, None, "fp16"], [good], AttributeError, "compress"),
        (hvd.grouped_allreduce, [None], [[good]], TypeError, "not iterable"),
        (hvd.grouped_allgather, [None], [[good]], TypeError, "not iterable"),
        (hvd.grouped_reducescatter, [None], [[good]], TypeError, "not iterable"),
        (hvd.allgather_object, [threading.Lock()], [1], TypeError, "pickle"),
    ]:
        is_culprit = hvd.rank() == 1
        with pytest.raises(
            error if is_culprit else hvd.MismatchError, match=text if is_culprit else f"rank 1 .*{text}"
        ):
            call(*(bad if is_culprit else good_arguments))
        assert_usable()


def test_a_name_stays_in_flight_until_its_end_is_seen():
    handle = hvd.allreduce_async(np.ones(1), name="x")
    time.sleep(0.1)
    for again in (hvd.allreduce_async, hvd.allreduce):
        with pytest.raises(ValueError, match='"x".*still in flight'):
            again(np.ones(1), name="x")
    other_kind = hvd.allgather_async(np.ones(1), name="x")
    while not hvd.poll(handle):
        time.sleep(0.001)
    hvd.allreduce_async(np.ones(1), name="x")
    hvd.barrier()
    assert hvd.allreduce(np.ones(1), name="x") == 1
    assert len(hvd.synchronize(other_kind)) == hvd.size()


def test_a_barrier_completes_while_requests_are_unmatched():
    if hvd.rank() == 0:
        handle = hvd.allreduce_async(np.ones(1), op=hvd.Sum)
        assert not hvd.poll(handle)
    hvd.barrier()
    if hvd.rank() != 0:
        handle = hvd.allreduce_async(np.ones(1), op=hvd.Sum)
    assert hvd.synchronize(handle) == hvd.size()


def test_requests_progress_while_their_owner_does_something_else(tmp_path):
    if hvd.rank() == 0:
        handle = hvd.allreduce_async(np.ones(300_000))
        while not (tmp_path / "done").exists():
            time.sleep(0.005)
        assert hvd.synchronize(handle).all()
    else:
        hvd.allreduce(np.ones(300_000))
        (tmp_path / "done").touch()


def test_threads_share_a_process_set():
    def work(thread):
        for step in range(60):
            mine = np.full(1 + step * 300, thread + step)
            assert (hvd.allreduce(mine, name=f"{thread}", op=hvd.Sum) == mine * hvd.size()).all()
            assert len(hvd.allgather(mine, name=f"{thread}")) == len(mine) * hvd.size()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def test_a_post_may_be_longer_than_a_slot():
    arrays = [np.full(int(index % 999 == 0), index) for index in range(40_000)]
    gathered = hvd.grouped_allgather(arrays, name="n" * 100_000)
    assert [array.tolist() for array in gathered] == [array.tolist() * hvd.size() for array in arrays]


def test_join():
    if hvd.rank() == 0:
        assert hvd.allreduce(np.float32(4)) == np.float32(4) / hvd.size()
        assert hvd.allreduce(np.float32(4), op=hvd.Min) == 4
        hvd.barrier()
        for call in (hvd.allgather, hvd.reducescatter, hvd.alltoall, lambda x: hvd.broadcast(x, 0)):
            with pytest.raises(hvd.MismatchError, match="rank.* 1.*called join"):
                call(np.ones(6))
    assert hvd.join() == 0
    assert_usable()


def test_join_returns_the_last_rank_even_within_one_round(tmp_path):
    if hvd.rank() == 0:
        while len(list(tmp_path.iterdir())) < hvd.size() - 1:
            time.sleep(0.01)
        time.sleep(1)
    (tmp_path / str(hvd.rank())).touch()
    assert hvd.join() == 0


def test_a_signal_handler_runs_during_a_wait_and_cannot_start_a_collective(tmp_path):
    seen = []

    def handler(*_):
        try:
            hvd.barrier()
        except RuntimeError as error:
            seen.append(str(error))
        (tmp_path / "handled").touch()

    if hvd.rank() == 0:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
    while hvd.rank() == 1 and not (tmp_path / "handled").exists():
        time.sleep(0.01)
    assert_usable()
    assert hvd.rank() != 0 or "signal handler" in seen[0]


def test_ranks_that_wait_for_each_other_raise():
    for ours, theirs, message in [
        (
            lambda: hvd.allreduce(1.0, name="a"),
            lambda: hvd.allreduce(1.0, name="b"),
            'allreduce "a", .* in allreduce "b"',
        ),
        (lambda: hvd.allreduce(1.0), hvd.barrier, r"allreduce #\d, .* in barrier"),
    ]:
        with pytest.raises(hvd.MismatchError, match=f"wait for each other: rank 0 .* in {message}"):
            (theirs if hvd.rank() else ours)()
        assert_usable()


def test_ranks_that_wait_for_another_thread_do_not():
    first, second = ("a", "b") if hvd.rank() else ("b", "a")
    later = threading.Timer(0.2, hvd.allreduce, [np.ones(1)], {"name": second})
    later.start()
    assert hvd.allreduce(np.ones(1), name=first) == 1
    later.join()


def test_ranks_with_different_cores_move_data_alike():
    cores = os.sched_getaffinity(0)
    rank = hvd.rank()
    hvd.shutdown()
    os.sched_setaffinity(0, cores if rank else [min(cores)])
    hvd.init()
    os.sched_setaffinity(0, cores)
    for power in range(20):
        assert (hvd.allreduce(np.arange(1 << power), op=hvd.Sum) == np.arange(1 << power) * hvd.size()).all()


def test_rows_beyond_the_splits_are_not_sent():
    output, _ = hvd.alltoall(np.arange(hvd.size() + 2), [1] * hvd.size())
    assert output.tolist() == [hvd.rank()] * hvd.size()
