"""Calls that don't fit, bad arguments, time-outs and ranks that leave."""

import gc
import re
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import halay.numpy as job
from halay._errors import HorovodInternalError, MismatchError
from tests.c10d.groups import default_group

ones = torch.ones
MISMATCHES = {
    "functions": [
        ("all_reduce(4 x float32, op=SUM)", lambda **how: dist.all_reduce(ones(4), **how)),
        ("broadcast(4 x float32, src=0)", lambda **how: dist.broadcast(ones(4), 0, **how)),
    ],
    "a barrier": [
        ("barrier()", lambda **how: dist.barrier(**how)),
        ("reduce(1 x float32, dst=1, op=MAX)", lambda **how: dist.reduce(ones(1), 1, ReduceOp.MAX, **how)),
    ],
    "sizes": [
        ("all_gather_single(2 x float32)", lambda **how: dist.all_gather_single(ones(4), ones(2), **how)),
        ("all_gather_single(3 x float32)", lambda **how: dist.all_gather_single(ones(6), ones(3), **how)),
    ],
    "dtypes": [
        ("all_reduce(4 x float32, op=SUM)", lambda **how: dist.all_reduce(ones(4), **how)),
        ("all_reduce(4 x int32, op=SUM)", lambda **how: dist.all_reduce(ones(4).int(), **how)),
    ],
    "roots": [
        ("gather(1 x float32, dst=1)", lambda **how: dist.gather(ones(1), None, 1, **how)),
        ("gather(1 x float32, dst=0)", lambda **how: dist.gather(ones(1), None, 0, **how)),
    ],
    "lists": [
        ("all_gather(float32, sizes=[1, 2])", lambda **how: dist.all_gather([ones(1), ones(2)], ones(1), **how)),
        ("all_gather(2 x float32)", lambda **how: dist.all_gather([ones(2), ones(2)], ones(2), **how)),
    ],
}


def assert_usable(size=2):
    dist.all_reduce(tensor := ones(1))
    assert tensor == size


@pytest.mark.transports("memory", "gloo")
@pytest.mark.ranks(2)
def test_a_mismatch_names_both_calls(tmp_path):
    with default_group(tmp_path) as (rank, _):
        for sides in MISMATCHES.values():
            pattern = r"rank 0 \(.+\) has called {}, rank 1 \(.+\) has called {}".format(
                *(re.escape(text) for text, _ in sides)
            )
            make = sides[rank][1]
            for call in (make, lambda make=make: make(async_op=True).wait()):
                with pytest.raises(MismatchError, match=pattern):
                    call()
            with pytest.raises(RuntimeError, match=pattern):
                make(async_op=True).get_future().wait()
        assert_usable()


@pytest.mark.ranks(2)
def test_a_mismatch_far_into_a_coalesced_call(tmp_path):
    with default_group(tmp_path) as (rank, _):
        with pytest.raises(MismatchError, match=r"tensor 19: .* shape \(1,\), .* shape \(2,\)"):
            dist.all_reduce_coalesced([*ones(19, 1), ones(1 + rank)])
        inputs = [*ones(19, 1), ones(1 + rank)]
        with pytest.raises(MismatchError, match=r"1, 1\] elements, .* 1, 2\] elements"):
            dist.all_gather_coalesced([list(map(torch.clone, inputs)) for _ in range(2)], inputs)


@pytest.mark.transports("memory", "gloo")
@pytest.mark.ranks(3)
def test_all_to_all_whose_sizes_do_not_fit_raises_everywhere_and_writes_nothing(tmp_path):
    with default_group(tmp_path) as (rank, size):
        expected = [2, 0, 1] if rank == 1 else [1, 1, 1]
        with pytest.raises(MismatchError, match=r"rank 0 .* sends 1 element\(s\) to rank 1 .*, which expects 2"):
            dist.all_to_all_single(output := torch.zeros(3), ones(3), expected, [1, 1, 1])
        assert not output.any()
        assert_usable(size)


@pytest.mark.ranks(3)
def test_a_subgroups_errors_use_the_jobs_ranks(tmp_path):
    with default_group(tmp_path) as (rank, _):
        group = dist.new_group([1, 2])
        if rank:
            with pytest.raises(MismatchError, match=r"rank 1 .*src=1\), rank 2 .*src=2\)"):
                dist.broadcast(ones(1), rank, group)
        dist.barrier()


@pytest.mark.ranks(2)
def test_bad_arguments_on_one_rank_raise_on_the_others_too(tmp_path):
    bad_calls = {
        "output has 3 elements, but needs 4": lambda: dist.all_gather_single(ones(3), ones(2)),
        "one dtype and device": lambda: dist.reduce_scatter_single(ones(1).int(), ones(2)),
        "tensor_list has 1 entries": lambda: dist.all_gather([ones(1)], ones(1)),
        "an entry of gather_list has 2": lambda: dist.gather(ones(1), [ones(1), ones(2)], 0),
        "do not divide evenly": lambda: dist.all_to_all_single(ones(3), ones(3)),
        "must add up to the 2 rows": lambda: dist.all_to_all_single(ones(2), ones(2), [1, 2], [1, 1]),
        "works on integers and bool": lambda: dist.all_reduce(ones(1), ReduceOp.BXOR),
        "AVG does not work on bool": lambda: dist.all_reduce(ones(1).bool(), ReduceOp.AVG),
        "as after expand": lambda: dist.broadcast(ones(1).expand(3), 1),
        "only ranks 0 to 1": lambda: dist.broadcast(ones(1), group_src=2),
        "can only be summed": lambda: dist.all_reduce(ones(1).to_sparse(), ReduceOp.MAX),
    }
    with default_group(tmp_path) as (rank, _):
        for text, call in bad_calls.items():
            with pytest.raises(MismatchError if rank else ValueError, match=text):
                dist.barrier() if rank else call()
        assert_usable()


@pytest.mark.ranks(2)
def test_the_groups_time_out(tmp_path):
    with default_group(tmp_path) as (rank, _):
        group = dist.new_group()
        group.set_timeout(timedelta(seconds=0.3))
        if rank == 0:
            with pytest.raises(HorovodInternalError, match=r"(?s)waited \d+ s for rank 1 .*`timeout`.*\n  rank 1 "):
                dist.all_reduce(ones(1), group=group)
        dist.barrier()
        with pytest.raises(HorovodInternalError, match="rank 0 .* reached the stall time limit"):
            dist.all_reduce(ones(1), group=group, async_op=True).wait()


@pytest.mark.ranks(2)
def test_a_wait_that_times_out_leaves_the_call_under_way(tmp_path):
    with default_group(tmp_path) as (rank, _):
        if rank == 0:
            work = dist.all_reduce(tensor := ones(1), async_op=True)
            with pytest.raises(HorovodInternalError, match="all_reduce #1 has not finished within .* 0.05 s"):
                work.wait(timedelta(seconds=0.05))
            with pytest.raises(HorovodInternalError, match="barrier #2 has not finished"):
                dist.barrier(timeout=timedelta(seconds=0.05))
            with pytest.raises(HorovodInternalError, match="0.01 s"):
                work.wait(0.01)
            assert not work.is_completed()
        job.barrier()
        if rank == 0:
            assert work.wait(timedelta(seconds=60)) and tensor == 2
        else:
            assert_usable()
            dist.barrier()


@pytest.mark.ranks(2)
def test_a_member_that_never_makes_the_group(tmp_path):
    with default_group(tmp_path) as (rank, _):
        if rank == 0:
            with pytest.raises(HorovodInternalError, match=r"new_group\(\): rank 0 .* for rank 1 .* its `timeout`"):
                dist.new_group(timeout=timedelta(seconds=0.2))
        dist.barrier()


@pytest.mark.ranks(2)
def test_a_peer_that_destroys_the_group(tmp_path):
    with default_group(tmp_path) as (rank, _):
        if rank == 0:
            with pytest.raises(HorovodInternalError, match=r"all_reduce #1: rank 1 .* destroyed the process group"):
                assert_usable()


@pytest.mark.transports("memory", "gloo")
@pytest.mark.ranks(2)
def test_a_new_group_does_not_wait_for_a_peer_that_has_destroyed_them_all(tmp_path):
    with default_group(tmp_path) as (rank, _):
        if rank == 0:
            with pytest.raises(HorovodInternalError, match=r"new_group\(\): rank 1 .* destroyed the process group"):
                dist.new_group(timeout=timedelta(seconds=20))


@pytest.mark.ranks(2)
def test_a_failed_future_keeps_no_tensor_alive(tmp_path):
    watched = []
    with default_group(tmp_path) as (rank, _):
        for has_ended in (False, True):
            work = dist.all_reduce(tensor := ones(1 + rank), async_op=True)
            watched.append(weakref.ref(tensor))
            if has_ended:
                with pytest.raises(MismatchError):
                    work.wait()
            with pytest.raises(RuntimeError, match="MismatchError: all_reduce"):
                work.get_future().wait()
    del work, tensor
    gc.collect()
    assert [tensor() for tensor in watched] == [None, None]
