import copy
import pickle
import threading

import numpy as np
import pytest

import halay.numpy as hvd


@pytest.mark.ranks(4)
def test_every_collective_runs_inside_a_set():
    odd, even = hvd.add_process_set([3, 1]), hvd.add_process_set(hvd.ProcessSet(np.array([0, 2])))
    mine, other = (odd, even) if hvd.rank() % 2 else (even, odd)
    low, high = mine.ranks
    data = np.full(2, hvd.rank())
    assert (mine.size(), mine.rank(), mine.included(), other.included()) == (2, hvd.rank() // 2, True, False)

    assert hvd.allreduce(data, process_set=mine).tolist() == [low + 1] * 2
    assert hvd.allgather(data, process_set=mine).tolist() == [low, low, high, high]
    assert hvd.broadcast(data, high, process_set=mine).tolist() == [high] * 2
    assert hvd.alltoall(data, process_set=mine).tolist() == [low, high]
    assert hvd.reducescatter(data, op=hvd.Sum, process_set=mine).tolist() == [low + high]
    assert hvd.broadcast_object(hvd.rank(), high, process_set=mine) == high
    with pytest.raises(hvd.MismatchError, match=f"rank {low} .*rank {high} "):
        hvd.allreduce(np.ones(hvd.rank()), process_set=mine)
    with pytest.raises(ValueError, match="not one of the process set's ranks"):
        hvd.broadcast(data, other.ranks[0], process_set=mine)
    for call in (lambda: hvd.barrier(other), other.rank):
        with pytest.raises(ValueError, match=f"Rank {hvd.rank()} is not part of"):
            call()


@pytest.mark.ranks(3)
def test_waiting_on_one_set_does_not_block_another():
    left, right = hvd.add_process_set([0, 1]), hvd.add_process_set([1, 2])
    if hvd.rank() == 1:
        waiter = threading.Thread(target=hvd.barrier, args=[left])
        waiter.start()
    if right.included():
        assert hvd.allreduce(np.ones(1), op=hvd.Sum, process_set=right) == 2
    hvd.barrier()
    if hvd.rank() == 0:
        hvd.barrier(left)
    if hvd.rank() == 1:
        waiter.join()


@pytest.mark.ranks(3)
def test_sets_are_added_and_removed():
    first = hvd.add_process_set([0, 1])
    with pytest.raises(ValueError, match="duplicate"):
        hvd.add_process_set([1, 0])
    for ranks in ([], [0, 3], [-1], [1, 1]):
        with pytest.raises(ValueError, match="distinct ranks from 0 to 2"):
            hvd.add_process_set(ranks)
    with pytest.raises(hvd.MismatchError, match=r"add_process_set\(\): rank 0 .* has ranks \[0\]"):
        hvd.add_process_set([hvd.rank()])

    assert hvd.remove_process_set(first)
    assert (first.process_set_id, first.size(), first.rank()) == (None, None, None)
    assert not hvd.remove_process_set(first) and not hvd.remove_process_set(hvd.global_process_set)
    assert hvd.add_process_set([1, 2]).process_set_id == 1
    with pytest.raises(ValueError, match="not registered"):
        hvd.barrier(first)
    assert hvd.add_process_set(first) is first
    if first.included():
        assert hvd.allreduce(np.ones(1), op=hvd.Sum, process_set=first) == 2


@pytest.mark.ranks(3)
def test_static_sets():
    rank = hvd.rank()
    pair, single = hvd.ProcessSet([2, 0]), hvd.ProcessSet([1])
    for _ in range(2):
        hvd.shutdown()
        assert pair.process_set_id is None
        hvd.init(process_sets=[pair, single])
        assert str(pair) == "ProcessSet(process_set_id=1, ranks=[0, 2], mpi_comm=None)"
        assert hvd.allreduce(np.array(hvd.rank()), process_set=pair if pair.included() else single) == 1

    hvd.shutdown()
    with pytest.raises(ValueError, match="entry number 1 is a duplicate"):
        hvd.init(process_sets=[pair, hvd.ProcessSet([0, 2])])
    with pytest.raises(hvd.MismatchError, match=r"init\(\): rank 0"):
        hvd.init(process_sets=[pair] if rank else [])
    assert not hvd.is_initialized()
    hvd.init(process_sets="dynamic")
    assert hvd.global_process_set.ranks == [0, 1, 2]


def test_a_copy_of_a_set_never_stands_for_another():
    subset = hvd.ProcessSet([0])
    subset.process_set_id = 5
    assert copy.deepcopy(subset) is subset
    assert pickle.loads(pickle.dumps(subset)).process_set_id is None
    assert pickle.loads(pickle.dumps(hvd.global_process_set)) is hvd.global_process_set


@pytest.mark.ranks(2)
def test_a_set_is_not_removed_by_its_ranks():
    hvd.add_process_set([0])
    with pytest.raises(TypeError, match=r"must be a ProcessSet, as add_process_set\(\) returns, not \[0\]"):
        hvd.remove_process_set([0])
