"""What sends and receives deliver, and in which order."""

import queue
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import halay.numpy as hvd
from halay._native import address_of
from halay._request import TensorSpec
from halay._runtime.process_sets import engine_of
from tests.launch.jobs import wait_until

# More than a ring or a socket's buffers hold.
LARGE = 3_000_001
everywhere = pytest.mark.transports("memory", "gloo")


def neighbours():
    return (hvd.rank() + 1) % hvd.size(), (hvd.rank() - 1) % hvd.size()


def values(sender, count, dtype=np.float32):
    return np.random.default_rng([sender, count]).integers(0, 127, count).astype(dtype)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.transports
def test_blocking_sends_round_a_ring_never_deadlock():
    right, left = neighbours()
    counts = [0, 1, 63, 64, 65, 16_385, 32_768, 524_224, 524_288, 524_289, 4 * LARGE, 5]
    for count in counts:
        hvd.send(values(hvd.rank(), count, np.int8), right)
    for count in counts:
        got = np.empty(count, np.int8)
        assert hvd.recv(got, left) == left
        assert np.array_equal(got, values(left, count, np.int8))


@pytest.mark.ranks(3)
@everywhere
@pytest.mark.parametrize("is_expected", [True, False])
def test_strides_and_shapes_may_differ_between_the_two_sides(is_expected):
    right, left = neighbours()

    def sent(sender):
        return values(sender, 1200 * 900).reshape(1200, 900)[::-2, ::3].T

    room = np.full((900, 402), -1, np.float32)
    target = room[:, 1:-1:2]
    handle = hvd.recv_async(target, left) if is_expected else None
    hvd.send(sent(hvd.rank()), right)
    assert (hvd.synchronize(handle) if is_expected else hvd.recv(target, left)) == left
    assert np.array_equal(target.ravel(), sent(left).ravel())
    assert (room == -1).sum() == room.size - target.size


@pytest.mark.ranks(2)
def test_numbers_records_and_foreign_byte_orders():
    record = np.dtype([(f"a_field_with_a_long_name_{index}", "f4") for index in range(4)])
    other = np.dtype([*record.descr[:3], ("last", "f4")])
    peer = 1 - hvd.rank()
    for sent, target in [
        (2.5, np.zeros(())),
        (np.arange(3), np.zeros(3, ">i8")),
        (np.ones(2, record), np.zeros(2, record)),
    ]:
        hvd.send(sent, peer)
        hvd.recv(target, peer)
        assert np.array_equal(target, sent)
    hvd.barrier()
    with pytest.raises(hvd.MismatchError):
        hvd.send(np.ones(2, record), 0) if hvd.rank() else hvd.recv(np.zeros(2, other), 1)


@pytest.mark.ranks(3)
@everywhere
def test_a_tag_keeps_its_order_and_other_tags_overtake():
    right, left = neighbours()
    tags = [0, -7, 2**63 - 1]
    messages = [(tags[number % 3], number, LARGE if number == 4 else 2) for number in range(900)]
    sends = [hvd.send_async(np.full(count, number, np.int32), right, tag) for tag, number, count in messages]
    for tag, number, count in sorted(messages, key=lambda message: -message[0]):
        hvd.recv(got := np.empty(count, np.int32), left, tag)
        assert (got == number).all()
    assert all(hvd.synchronize(handle) is None for handle in sends)


@pytest.mark.ranks(3)
@everywhere
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))])
def test_random_traffic_with_every_send_before_any_receive(seed):
    random, rank = np.random.default_rng(seed), hvd.rank()
    counts = random.choice([0, 1, 999, 70_000, 400_000], 90) + random.integers(0, 2, 90)
    plan = [(*map(int, random.integers(0, 3, 3)), int(count), number) for number, count in enumerate(counts)]
    own = np.random.default_rng([seed, rank])
    handles, results = [], []
    for _, receiver, tag, count, number in (message for message in plan if message[0] == rank):
        handles.append(hvd.send_async(values(number, count), receiver, tag))
        if own.random() < 0.5:
            hvd.synchronize(handles[own.integers(len(handles))])
    order = own.random((3, 3))  # Of the senders and tags. Within each, that of the sends must be kept.
    for sender, _, tag, count, number in sorted((m for m in plan if m[1] == rank), key=lambda m: order[m[0], m[2]]):
        handles.append(hvd.recv_async(got := np.empty(count, np.float32), sender, tag))
        results.append((got, values(number, count)))
        if own.random() < 0.5:
            hvd.synchronize(handles[-1])
    list(map(hvd.synchronize, handles))
    assert all(np.array_equal(got, expected) for got, expected in results)


@pytest.mark.ranks(3)
@everywhere
def test_a_receive_from_any_rank_tells_the_sender():
    if hvd.rank():
        for number in range(50):
            hvd.send(np.array([hvd.rank(), number]), 0)
        return
    seen = {1: [], 2: []}
    for _ in range(100):
        source = hvd.recv(got := np.empty(2, np.int64))
        assert got[0] == source
        seen[source].append(got[1])
    assert seen == {1: list(range(50)), 2: list(range(50))}


@pytest.mark.ranks(3)
@everywhere
def test_ranks_are_the_jobs_and_sets_are_apart():
    pair = hvd.add_process_set([1, 2])
    got = np.zeros(1)
    if hvd.rank() == 2:
        handles = [hvd.send_async(np.array([1.0]), 1), hvd.send_async(np.array([2.0]), 1, process_set=pair)]
        list(map(hvd.synchronize, handles))
        with pytest.raises(ValueError, match=r"dst is 0, which is not one of the process set's ranks, \[1, 2\]"):
            hvd.send(got, 0, process_set=pair)
    elif hvd.rank() == 1:
        assert (hvd.recv(got, process_set=pair), got[0]) == (2, 2.0)
        assert (hvd.recv(got), got[0]) == (2, 1.0)


@pytest.mark.ranks(3)
@everywhere
def test_messages_move_while_nobody_waits_for_them():
    right, left = neighbours()
    got = np.empty(LARGE, np.float32)
    handles = [hvd.send_async(values(hvd.rank(), LARGE), right), hvd.recv_async(got, left)]
    assert hvd.allreduce(np.ones(1), op=hvd.Sum) == 3
    wait_until(lambda: all(map(hvd.poll, handles)))
    assert np.array_equal(got, values(left, LARGE))


@pytest.mark.ranks(3)
@everywhere
def test_several_threads_at_once():
    right, left = neighbours()
    rank = hvd.rank()

    def work(tag):
        for number, count in enumerate([1, 40_000, 7, 300_000] * 5):
            hvd.send(np.full(count, 1000 * rank + 100 * tag + number), right, tag)
            hvd.recv(got := np.empty(count, np.int64), left, tag)
            assert (got == 1000 * left + 100 * tag + number).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.ranks(3)
@everywhere
@pytest.mark.parametrize(("count", "dtype"), [(LARGE - 1, "float32"), (LARGE, "int32")])
def test_a_mismatch_raises_on_both_sides_and_the_pair_goes_on(count, dtype):
    text = (
        rf"with tag 5: rank 2 \(.*\) called send with {LARGE} element\(s\) of float32, "
        rf"but rank 0 \(.*\) called recv with {count} element\(s\) of {dtype}"
    )
    if hvd.rank() == 2:
        with pytest.raises(hvd.MismatchError, match=f"^send to rank 0 {text}"):
            hvd.send(np.ones(LARGE, np.float32), 0, 5)
        hvd.send(np.array([7]), 0, 5)
    elif hvd.rank() == 0:
        with pytest.raises(hvd.MismatchError, match=f"^recv from rank 2 {text}"):
            hvd.recv(untouched := np.zeros(count, dtype), tag=5)
        assert not untouched.any()
        hvd.recv(got := np.zeros(1, np.int64), 2, 5)
        assert got == 7
    hvd.barrier()


@pytest.mark.ranks(3)
def test_a_quick_sender_does_not_fill_the_memory_of_a_pipeline():
    data = np.zeros(2_000_000, np.int32)
    tracemalloc.start()
    try:
        for number in range(30):
            if hvd.rank() == 0:
                data[:] = number
            else:
                hvd.recv(data, hvd.rank() - 1)
            if hvd.rank() < 2:
                hvd.send(data, hvd.rank() + 1)
            else:
                time.sleep(0.3 if number == 2 else 0.005)
            assert data[-1] == number
        assert tracemalloc.get_traced_memory()[1] < 2**26 + 3 * data.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.ranks(3)
def test_a_rank_that_is_blocked_in_a_send_frees_a_chain_of_others():
    data = np.zeros(1)
    if hvd.rank() == 0:
        hvd.send(data, 1)
        assert [(hvd.recv(data, 2), data[0]) for _ in range(3)] == [(2, 0), (2, 1), (2, 2)]
    elif hvd.rank() == 1:
        assert (hvd.recv(data, 2), hvd.recv(data, 0)) == (2, 0)
    else:
        for number, peer in enumerate([0, 0, 0, 1]):
            hvd.send(data + number, peer)


@pytest.mark.ranks(1, 2)
def test_sending_to_oneself():
    handle = hvd.recv_async(got := np.empty(LARGE, np.float32))
    hvd.send(values(0, LARGE), hvd.rank())
    assert hvd.synchronize(handle) == hvd.rank()
    assert np.array_equal(got, values(0, LARGE))
    hvd.barrier()


@pytest.mark.ranks(2)
def test_bad_arguments_raise_and_start_nothing():
    peer, good = 1 - hvd.rank(), np.zeros(2)
    for call, arguments, error, text in [
        (hvd.send, (good, 2), ValueError, "dst is 2"),
        (hvd.recv, (good, -1), ValueError, "src is -1"),
        (hvd.send, (good, None), TypeError, "dst must be an integer"),
        (hvd.send, (good, peer, "a"), TypeError, "tag must be an integer"),
        (hvd.recv, (good, peer, 2**63), ValueError, "64 bits"),
        (hvd.send, (np.array([None]), peer), TypeError, "plain values"),
        (hvd.recv, ([0.0], peer), TypeError, "needs a NumPy array"),
        (hvd.recv, (np.broadcast_to(1.0, 2), peer), ValueError, "read-only"),
        (hvd.recv, (np.lib.stride_tricks.as_strided(good, (2,), (0,)), peer), ValueError, "share memory"),
    ]:
        with pytest.raises(error, match=text):
            call(*arguments)
    hvd.send(np.ones(2), peer)
    hvd.recv(good, peer)
    assert good.all()


@pytest.mark.ranks(2)
def test_a_wait_that_times_out_leaves_the_receive_pending_and_a_callback_may_wait():
    courier, peer = engine_of(hvd.global_process_set).courier, 1 - hvd.rank()
    first, replies = np.zeros(1), queue.SimpleQueue()

    def reply(delivery):
        hvd.send(first + 1, delivery.member, 1)
        hvd.recv(second := np.zeros(1), peer, 1)
        replies.put(second[0])

    delivery = courier.receive(None, 0, TensorSpec("float64", 8, (1,)), address_of(first), first, reply)
    with pytest.raises(TimeoutError, match="recv from any rank"):
        courier.wait(delivery, 0.01)
    assert engine_of(hvd.global_process_set).open_calls("set") == [("recv from any rank", "set", False, "")]
    hvd.barrier()
    handle = hvd.send_async(np.array([10.0 * hvd.rank()]), peer)
    assert replies.get(timeout=60) == 10 * hvd.rank() + 1
    hvd.synchronize(handle)
    hvd.barrier()
    assert replies.empty()
