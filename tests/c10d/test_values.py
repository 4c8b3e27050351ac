"""Each collective against what one process computes."""

import functools
import gc
import threading
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional

import halay.numpy as job
from tests.c10d.groups import assert_equal, default_group, values
from tests.launch.jobs import wait_until

LARGE = 300_001  # It takes several steps, and its parts straddle them.
FOLDS = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def call(function, is_async, *arguments, **options):
    work = function(*arguments, async_op=is_async, **options)
    assert (work is not None) == is_async
    if work is not None:
        work.wait()


def check_reductions(rank, size, op, count, dtype, expected_of, is_async):
    own = functools.partial(values, rank, count * size, dtype)
    expected = expected_of([values(other, count * size, dtype) for other in range(size)])
    call(dist.all_reduce, is_async, result := own(), op)
    assert_equal(result, expected)
    call(dist.reduce, is_async, result := own(), size - 1, op)
    assert_equal(result, expected if rank == size - 1 else own())
    call(dist.reduce_scatter_single, is_async, result := torch.zeros(count, dtype=dtype), own(), op)
    assert_equal(result, expected.chunk(size)[rank])
    call(dist.reduce_scatter, is_async, result.zero_(), [part.clone() for part in own().chunk(size)], op)
    assert_equal(result, expected.chunk(size)[rank])


@pytest.mark.transports("memory", "gloo")
@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("is_async", [False, True])
def test_every_op(tmp_path, is_async):
    with default_group(tmp_path) as (rank, size):
        for name, fold in FOLDS.items():
            dtypes = [torch.int64, torch.uint8, torch.bool] + [torch.float32, torch.bfloat16] * (name[0] != "B")
            for dtype, count in [*((dtype, 7) for dtype in dtypes), (torch.int32, LARGE)]:
                expected_of = functools.partial(functools.reduce, fold)
                check_reductions(rank, size, getattr(ReduceOp, name), count, dtype, expected_of, is_async)
        for op, expected_of in [
            (ReduceOp.AVG, lambda parts: sum(parts) / size),
            (ReduceOp.PREMUL_SUM(0.25), lambda parts: sum(parts) / 4),
            (ReduceOp.PREMUL_SUM(torch.tensor([2.0])), lambda parts: sum(parts) * 2),
        ]:
            check_reductions(rank, size, op, 5, torch.float64, expected_of, is_async)


def check_moves(rank, size, count, is_async, make=torch.clone):
    """`make` gives a tensor with the same values, in the layout under test."""

    def part(sender, receiver=0):
        return make(values(sender * size + receiver, count))

    def blanks():
        return [make(torch.zeros(count)) for _ in range(size)]

    everyone, root = range(size), size - 1
    call(dist.broadcast, is_async, result := part(rank), root)
    assert_equal(result, part(root))
    call(dist.all_gather, is_async, results := blanks(), part(rank))
    assert_equal(results, list(map(part, everyone)))
    call(dist.all_gather_single, is_async, result := make(torch.zeros(size * count)), part(rank))
    assert_equal(result, torch.cat(results))
    call(dist.gather, is_async, part(rank), results := blanks() if rank == root else None, root)
    assert_equal(results, list(map(part, everyone)) if rank == root else None)
    outgoing, incoming = [part(rank, other) for other in everyone], [part(other, rank) for other in everyone]
    call(dist.scatter, is_async, result := blanks()[0], outgoing if rank == root else None, root)
    assert_equal(result, part(root, rank))
    call(dist.all_to_all, is_async, results := blanks(), outgoing)
    assert_equal(results, incoming)
    call(dist.all_to_all_single, is_async, result := make(torch.zeros(size * count)), make(torch.cat(outgoing)))
    assert_equal(result, torch.cat(incoming))
    call(dist.reduce_scatter, is_async, result := blanks()[0], outgoing)
    assert_equal(result, sum(incoming))
    call(dist.barrier, is_async)


def check_uneven_sizes(rank, size):
    everyone = range(size)
    dist.all_gather(results := [torch.zeros(other) for other in everyone], values(rank, rank))
    assert_equal(results, [values(other, other) for other in everyone])
    dist.reduce_scatter(result := torch.zeros(rank), [values(rank, other) for other in everyone])
    assert_equal(result, sum(values(other, rank) for other in everyone))

    def rows(sender, receiver):
        return values(sender * size + receiver, 2 * (2 * sender + receiver)).view(-1, 2)

    outgoing, incoming = [rows(rank, other) for other in everyone], [rows(other, rank) for other in everyone]
    dist.all_to_all(results := list(map(torch.zeros_like, incoming)), outgoing)
    assert_equal(results, incoming)
    result = torch.zeros_like(torch.cat(incoming))
    dist.all_to_all_single(result, torch.cat(outgoing), list(map(len, incoming)), list(map(len, outgoing)))
    assert_equal(result, torch.cat(incoming))


@pytest.mark.transports("memory", "gloo")
@pytest.mark.ranks(1, 3)
def test_moves(tmp_path):
    with default_group(tmp_path) as (rank, size):
        for is_async in (False, True):
            for count in (0, 5, LARGE):
                check_moves(rank, size, count, is_async)
            check_moves(rank, size, 5, is_async, lambda tensor: torch.stack([tensor, tensor], 1)[:, 0])
            check_moves(rank, size, 5, is_async, lambda tensor: torch._neg_view(-tensor))
        check_uneven_sizes(rank, size)


@pytest.mark.ranks(3, environments={"device": {"HALAY_DEVICE_BACKENDS": "cpu:gloo"}})
def test_the_path_of_a_gpu(tmp_path):
    with default_group(tmp_path) as (rank, size):
        for is_async in (False, True):
            check_moves(rank, size, 5, is_async)
            check_reductions(rank, size, ReduceOp.SUM, 5, torch.float32, sum, is_async)
        check_uneven_sizes(rank, size)
        dist.all_reduce_coalesced(twice := [torch.ones(2)] * 2)
        assert twice[0].tolist() == [3, 3]
        assert_equal(dist.all_reduce(torch.ones(2), async_op=True).get_future().wait(), [torch.full((2,), 3.0)])
        with pytest.raises(ValueError, match="Use a tensor in host memory"):
            dist.all_reduce(torch.ones(1, dtype=torch.int32), ReduceOp.BOR)


@pytest.mark.transports("memory", "gloo")
@pytest.mark.ranks(3)
def test_an_output_may_share_memory_with_the_input(tmp_path):
    with default_group(tmp_path) as (rank, size):
        everyone = [values(other, size * LARGE) for other in range(size)]
        whole = everyone[rank].clone()
        dist.reduce_scatter_single(whole.chunk(size)[rank], whole)
        dist.all_gather_single(whole, whole.chunk(size)[rank])
        assert_equal(whole, sum(everyone))
        whole = everyone[rank].clone()
        dist.reduce_scatter_single(whole[:LARGE], whole)
        assert_equal(whole[:LARGE], sum(everyone).chunk(size)[rank])
        whole = everyone[rank].clone()
        dist.all_to_all_single(whole, whole)
        assert_equal(whole, torch.cat([tensor.chunk(size)[rank] for tensor in everyone]))

        def splits(member):
            return [LARGE + (LARGE // 2) * ((member + other) % size - 1) for other in range(size)]

        whole = everyone[rank].clone()
        dist.all_to_all_single(whole, whole, splits(rank), splits(rank))
        assert_equal(whole, torch.cat([everyone[other].split(splits(other))[rank] for other in range(size)]))


@pytest.mark.ranks(2)
def test_coalesced_forms(tmp_path):
    with default_group(tmp_path) as (rank, size):

        def pair(member):
            return [values(member, 2), values(member, 8)]

        total = list(map(torch.add, pair(0), pair(1)))
        assert_equal(dist.all_reduce_coalesced(pair(rank), async_op=True).wait(), total)
        dist.all_gather_coalesced(lists := [pair(9), pair(9)], pair(rank))
        assert_equal(lists, [pair(0), pair(1)])
        for device in (None, torch.device("cpu")):
            gathered, scattered = [torch.zeros(4), torch.zeros(16)], [torch.zeros(1), torch.zeros(4)]
            for function, outputs in [(dist.all_gather_single, gathered), (dist.reduce_scatter_single, scattered)]:
                with dist._coalescing_manager(device=device, async_ops=True) as manager:
                    for output, tensor in zip(outputs, pair(rank), strict=True):
                        function(output, tensor)
                manager.wait()
            assert_equal(gathered, list(map(torch.cat, zip(pair(0), pair(1), strict=True))))
            assert_equal(scattered, [tensor.chunk(size)[rank] for tensor in total])


@pytest.mark.transports("memory", "gloo")
@pytest.mark.ranks(3)
def test_a_tensor_that_is_listed_twice_is_reduced_once(tmp_path):
    """As the gradient of tied weights may be."""
    with default_group(tmp_path) as (rank, size):
        tensor, other = values(rank, LARGE), values(rank)
        dist.all_reduce_coalesced([tensor, other, tensor.view(1, -1)])
        assert_equal([tensor, other], [sum(values(r, count) for r in range(size)) for count in (LARGE, 6)])


@pytest.mark.ranks(2)
def test_the_groups_own_methods(tmp_path):
    with default_group(tmp_path) as (rank, _):
        group, minute = dist.group.WORLD, timedelta(minutes=1)
        for start, expected in [
            (lambda x: group.allreduce([x]), 3),
            (lambda x: group.allreduce(x, op=ReduceOp.MIN), 1),
            (lambda x: group.broadcast(x, root=1, timeout=minute), 2),
            (lambda x: group.reduce(x, 1, ReduceOp.PRODUCT, minute), (1, 2)[rank]),
            (lambda x: group.scatter(x, [x + 4, x + 5] if rank else [], 1), (6, 7)[rank]),
        ]:
            assert start(torch.tensor([rank + 1])).get_future().wait()[0] == expected
        assert group.barrier(minute).wait()


@pytest.mark.ranks(2)
def test_functional_collectives(tmp_path):
    with default_group(tmp_path) as (rank, _):
        world, own, both = dist.group.WORLD, values(rank), torch.stack([values(0), values(1)])
        assert_equal(functional.all_reduce(own, "max", world).wait(), both.amax(0))
        assert_equal(functional.broadcast(own, 1, world).wait(), both[1])
        assert_equal(functional.all_gather_tensor(own, 0, world).wait(), both.ravel())
        assert_equal(functional.reduce_scatter_tensor(own, "sum", 0, world).wait(), both.sum(0).chunk(2)[rank])
        assert_equal(functional.all_to_all_single(own, None, None, world).wait(), both.chunk(2, 1)[rank].ravel())
        dist.all_reduce(pending := functional.all_reduce(own, "sum", world))
        assert_equal(pending.wait(), 2 * both.sum(0))


@pytest.mark.ranks(3)
def test_objects_and_sparse_tensors(tmp_path):
    with default_group(tmp_path) as (rank, size):
        expected = [{"rank": "x" * other} for other in range(size)]
        dist.all_gather_object(gathered := [None] * size, expected[rank])
        assert gathered == expected
        dist.gather_object(expected[rank], gathered := [None] * size if rank == 1 else None, 1)
        assert gathered == (expected if rank == 1 else None)
        dist.scatter_object_list(received := [None], expected if rank == 2 else None, 2)
        assert received == [expected[rank]]
        dist.broadcast_object_list(received, 1)
        assert received == [expected[1]]

        def dense(member):
            return values(member, 8).view(4, 2) * (torch.arange(4) < member)[:, None]

        dist.all_reduce(summed := dense(rank).to_sparse(1))
        assert_equal(summed.to_dense(), sum(map(dense, range(size))))


@pytest.mark.ranks(2)
def test_calls_in_flight_run_in_order(tmp_path):
    with default_group(tmp_path) as (rank, _):
        tensor = torch.ones(3)
        if rank:
            works = [dist.all_reduce(tensor, async_op=True) for _ in range(10)]
            assert all(work.wait() for work in reversed(works))
        else:
            for _ in range(10):
                dist.all_reduce(tensor)
        assert tensor.tolist() == [1024] * 3


@pytest.mark.ranks(2)
def test_a_futures_callback_may_wait_for_another_call(tmp_path):
    """As DDP's PowerSGD hook does."""

    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

    with default_group(tmp_path):
        for _ in range(20):
            work = dist.all_reduce(tensor := torch.ones(2), async_op=True)
            assert_equal(work.get_future().then(again).wait(), [torch.full((2,), 4.0)])
            assert work.is_completed() and work.is_success() and work.result()[0] is tensor


@pytest.mark.ranks(2)
def test_a_futures_callback_may_wait_for_calls_that_the_script_has_started(tmp_path):
    with default_group(tmp_path) as (rank, _):
        first, second, message = torch.ones(3, 1)
        if rank == 0:
            works = [dist.all_reduce(tensor, async_op=True) for tensor in (first, second)] + [dist.irecv(message, 1)]
            future = works[0].get_future().then(lambda _: all(work.wait() for work in works))
        job.barrier()
        if rank == 0:
            assert future.wait() and (second, message) == (2, 2)
        else:
            dist.all_reduce(first)
            dist.all_reduce(second)
            dist.send(second, 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["collectives", "messages"])
def test_callbacks_may_block_on_the_futures_of_later_calls(kind, tmp_path):
    """The script waits inside torch too, so no thread is left that knows of the group."""
    before = threading.active_count()
    with default_group(tmp_path) as (rank, _):
        tensors = torch.full((3, 1), 1.0 + rank)
        transfer = functools.partial(dist.isend, dst=0) if rank else functools.partial(dist.irecv, src=1)
        start = transfer if kind == "messages" else functools.partial(dist.all_reduce, async_op=True)
        if rank == 0:
            first, second, third = [start(tensor).get_future() for tensor in tensors]
            after_second = second.then(lambda _: third.wait()[0].item())
            after_first = first.then(lambda _: after_second.wait())
        job.barrier()
        if rank == 0:
            assert after_first.wait() == (2 if kind == "messages" else 3)
        else:
            for tensor in tensors:
                start(tensor).wait()
        job.barrier()
    wait_until(lambda: threading.active_count() <= before)


@pytest.mark.ranks(2)
def test_a_callback_that_blocks_on_a_future_learns_that_the_peer_has_left(tmp_path):
    with default_group(tmp_path) as (rank, _):
        if rank == 0:
            first, second = [dist.barrier(async_op=True).get_future() for _ in range(2)]
            after_first = first.then(lambda _: second.wait())
        job.barrier()
        if rank == 0:
            with pytest.raises(RuntimeError, match="rank 1"):
                after_first.wait()
        else:
            dist.barrier()


@pytest.mark.ranks(2)
def test_a_finished_call_keeps_no_tensor_alive(tmp_path):
    with default_group(tmp_path):
        gc.disable()
        try:
            work = dist.all_reduce(tensor := torch.ones(2), async_op=True)
            work.get_future().wait()
            watched = weakref.ref(tensor)
            dist.destroy_process_group()  # The thread that ran the call has let go of it by then.
            del work, tensor
            assert watched() is None
        finally:
            gc.enable()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("part", [3_000, 100_000])
def test_inputs_and_outputs_may_overlap_in_any_way(part, tmp_path):
    def ramp(rank, count):
        return torch.arange(count, dtype=torch.float64) + rank * 1e7

    def sent_by(rank):
        return [part // (1 + (2 * rank + peer) % 4) for peer in range(3)]

    with default_group(tmp_path) as (rank, _):
        sizes = [part // 4, part, part]
        both = ramp(rank, sum(sizes))
        dist.all_gather(list(both.split(sizes)), both[: sizes[rank]])
        assert_equal(both, torch.cat([ramp(each, sizes[each]) for each in range(3)]))

        both = ramp(rank, 3 * part + 8)
        dist.all_to_all_single(both[8:], both[:-8])
        assert_equal(both[8:], torch.cat([ramp(each, 3 * part).chunk(3)[rank] for each in range(3)]))

        parts = [ramp(each, sum(sent_by(each))).split(sent_by(each))[rank] for each in range(3)]
        both, sent, expected = ramp(rank, 3 * part), sent_by(rank), list(map(len, parts))
        dist.all_to_all(list(both[: sum(expected)].split(expected)), list(both[: sum(sent)].split(sent)))
        assert_equal(both[: sum(expected)], torch.cat(parts))
