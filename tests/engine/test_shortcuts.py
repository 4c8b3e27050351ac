"""Blocking calls that the native core carries out alone, among peers that may go any other way."""

import _thread
import contextlib
import functools
import gc
import itertools
import signal
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

import halay.numpy as hvd
from halay._api.blocking import Blocking
from halay._api.reductions import Reductions
from halay._runtime.process_sets import engine_of
from halay.numpy._arrays import ArrayAdapter

pytestmark = pytest.mark.ranks(2, 3)


def taken():
    return engine_of(hvd.global_process_set).controls.transport.shortcuts()


def values(rank, rows, columns=3):
    return np.arange(rows * columns, dtype=np.float32).reshape(rows, columns) % 1021 + 2048 * rank


def share(array):
    return np.array_split(array, hvd.size())[hvd.rank()]


# The blocking call, the same as a handle, and the result from all ranks' inputs.
CALLS = {
    "allreduce": (lambda x: hvd.allreduce(x, op=hvd.Sum), lambda x: hvd.allreduce_async(x, op=hvd.Sum), sum),
    "allreduce_": (lambda x: hvd.allreduce_(x, op=hvd.Sum), lambda x: hvd.allreduce_async_(x, op=hvd.Sum), sum),
    "broadcast": (lambda x: hvd.broadcast(x, 1), lambda x: hvd.broadcast_async(x, 1), lambda xs: xs[1]),
    "broadcast_": (lambda x: hvd.broadcast_(x, 1), lambda x: hvd.broadcast_async_(x, 1), lambda xs: xs[1]),
    "allgather": (hvd.allgather, hvd.allgather_async, np.concatenate),
    "alltoall": (hvd.alltoall, hvd.alltoall_async, lambda xs: np.concatenate([share(x) for x in xs])),
    "reducescatter": (
        lambda x: hvd.reducescatter(x, op=hvd.Sum),
        lambda x: hvd.reducescatter_async(x, op=hvd.Sum),
        lambda xs: share(sum(xs)),
    ),
}


@pytest.mark.parametrize("peer", ["alike", "strided", "asynchronous"])
@pytest.mark.parametrize("call", CALLS)
def test_the_result_is_the_same_whichever_way_a_peer_goes(call, peer):
    blocking, started, reference = CALLS[call]
    for rows in (6, 6, 3006, 120_006):
        inputs = [values(rank, rows) for rank in range(hvd.size())]
        own, before = inputs[hvd.rank()].copy(), taken()
        departs = hvd.rank() == 0 and peer != "alike"
        if departs and peer == "asynchronous":
            result = hvd.synchronize(started(own))
            result = result[0] if call == "alltoall" else result
        else:
            result = blocking(np.asfortranarray(own) if departs else own)
        np.testing.assert_array_equal(result, reference(inputs), strict=True)
        assert taken() - before == (not departs)
        if not departs:
            assert (result is own) == call.endswith("_")


def test_rows_may_differ_between_ranks():
    size, rank, before = hvd.size(), hvd.rank(), taken()
    inputs = [values(each, size * (each + 1)) for each in range(size)]
    np.testing.assert_array_equal(hvd.allgather(inputs[rank]), np.concatenate(inputs))
    np.testing.assert_array_equal(hvd.alltoall(inputs[rank]), np.concatenate([share(x) for x in inputs]))
    assert taken() - before == 2

    # Rank 0 sends all to the last, and so the counts must be swapped.
    own = values(rank, size)
    result = hvd.alltoall(own) if rank else hvd.alltoall(own, [0] * (size - 1) + [size])[0]
    from_first = values(0, size)[: size * (rank == size - 1)]
    np.testing.assert_array_equal(
        result, np.concatenate([from_first, *(share(values(r, size)) for r in range(1, size))])
    )


def test_calls_that_differ_in_one_argument_have_their_own_recipes():
    size = hvd.size()
    for _ in range(2):
        for dtype in (np.float32, np.int32):
            for shape in ((2, 3), (3, 2), (6,), ()):
                x = np.full(shape, 2, dtype)
                for options, expected in [
                    ({"op": hvd.Sum}, 2 * size),
                    ({"op": hvd.Max}, 2),
                    ({"op": hvd.Sum, "prescale_factor": 3}, 6 * size),
                    ({"op": hvd.Sum, "postscale_factor": 0.5}, size),
                ]:
                    result = hvd.allreduce(x, **options)
                    np.testing.assert_array_equal(result, np.full(shape, expected, dtype), strict=True)
        assert [hvd.broadcast(np.array([hvd.rank()]), root)[0] for root in range(size)] == list(range(size))


@pytest.mark.parametrize("call", CALLS)
def test_a_mismatch_after_a_good_call_raises_and_the_job_goes_on(call):
    blocking, _, reference = CALLS[call]
    blocking(values(0, 6))
    with pytest.raises(hvd.MismatchError, match="shape"):
        blocking(values(0, 6, columns=3 + hvd.rank()))
    np.testing.assert_array_equal(blocking(values(0, 6)), reference([values(0, 6)] * hvd.size()))


def test_an_array_that_became_read_only_is_refused():
    x = np.ones(3)
    hvd.allreduce_(x)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        hvd.allreduce_(x)


@contextlib.contextmanager
def signalled_once(is_handled_at_once):
    """Yields reductions whose first shortcut gets a signal as it looks at the array. The handler raises."""

    def handler(*_):
        raise TimeoutError

    # With no Python frame in the doubt, the handler that interrupt_main() asks for has no place to run.
    send = signal.raise_signal if is_handled_at_once else _thread.interrupt_main
    answers = itertools.chain(map(bool, map(send, [signal.SIGUSR1])), itertools.repeat(False))
    adapter = ArrayAdapter()
    adapter.doubts = lambda *_: (functools.partial(next, answers),)
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        yield Reductions(Blocking(adapter), __name__)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_what_a_signal_handler_raises_before_the_round_is_not_lost():
    with signalled_once(is_handled_at_once=True) as reductions, pytest.raises(TimeoutError):
        reductions.allreduce(np.ones(1))
    assert hvd.allreduce(np.ones(1), op=hvd.Sum) == hvd.size()


def test_what_a_signal_handler_raises_after_a_void_round_reaches_the_peers():
    if hvd.rank() == 0:
        with signalled_once(is_handled_at_once=False) as reductions, pytest.raises(TimeoutError):
            reductions.allreduce_(np.ones(1))
        assert engine_of(hvd.global_process_set).controls.transport.fault() is not None
    else:
        with pytest.raises(hvd.HorovodInternalError, match=r"rank 0 .* failed"):
            hvd.synchronize(hvd.allreduce_async_(np.ones(1)))


def test_shortcuts_count_as_calls_and_keep_nothing():
    engine, x, name = engine_of(hvd.global_process_set), np.ones((6, 2), np.float32), "kept"

    def repeat(times):
        for _ in range(times):
            for blocking, _, _ in CALLS.values():
                blocking(np.zeros_like(x))
            hvd.allreduce(x, name=name)
            hvd.allgather(x[hvd.rank() :])

    repeat(300)  # Past the small integers, which are never allocated.
    gc.collect()
    calls, counts = engine.calls, [sys.getrefcount(each) for each in (x, x.dtype, name, engine)]
    tracemalloc.start()
    repeat(300)
    gc.collect()
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert engine.calls - calls == 300 * (len(CALLS) + 2)
    assert [sys.getrefcount(each) for each in (x, x.dtype, name, engine)] == counts
    assert grown < 8000
    result = weakref.ref(hvd.allgather(x))
    assert result() is None
