"""Ranks that do not all do the same."""

import pytest
import torch

import halay.torch as hvd
from tests.torch.training import assert_values, descend, leaf

pytestmark = pytest.mark.ranks(2)


def step(optimizer, weight, *grads):
    optimizer.zero_grad()
    for grad in grads:
        (weight * grad).backward()
    optimizer.step()


@pytest.mark.parametrize(("op", "expected"), [(hvd.Average, -6), (hvd.Sum, -12)])
def test_a_rank_that_skips_backward(op, expected):
    weight = leaf(0)
    optimizer = descend(weight, op=op)
    for turn in range(3):
        step(optimizer, weight, *[4] * (turn % 2 == hvd.rank()))
    assert_values(weight, [expected])


def test_unequal_numbers_of_passes_within_the_allowance():
    weight = leaf(0)
    optimizer = descend(weight, backward_passes_per_step=3)
    for _ in range(2):
        step(optimizer, weight, *[[1, 2, 3], [4]][hvd.rank()])
    assert_values(weight, [-10])


def test_an_extra_backward_is_not_mixed_into_the_next_step():
    weight = leaf(0)
    optimizer = descend(weight)
    if hvd.rank() == 1:
        step(optimizer, weight, 1)
    with pytest.raises(hvd.MismatchError, match="equally often"):
        step(optimizer, weight, *[[1, 1], [1]][hvd.rank()])
    hvd.broadcast_(weight, 1)
    step(optimizer, weight, 2 * hvd.rank())
    assert_values(weight, [-2])


def test_a_step_that_one_rank_drops_is_noticed():
    weight = leaf(0)
    optimizer = descend(weight)
    weight.backward()
    if hvd.rank() == 1:
        optimizer.step()
    with pytest.raises(hvd.MismatchError, match="equally often"):
        step(optimizer, weight, 1)


def test_after_synchronize_a_rank_may_drop_the_step():
    weight = leaf(0)
    optimizer = descend(weight)
    for _ in range(2):
        optimizer.zero_grad()
        (weight * hvd.rank()).backward()
        optimizer.synchronize()
        if hvd.rank() == 0:
            with optimizer.skip_synchronize():
                optimizer.step()
    assert_values(hvd.broadcast(weight, 0), [-1])


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("wait", ["barrier", "allreduce"])
def test_a_lone_backward_is_withdrawn_while_the_others_wait(wait):
    weight = leaf(0)
    optimizer = descend(weight)
    if hvd.rank() == 0:
        with pytest.warns(UserWarning, match="unreduced"):
            (weight * 6).backward()
        assert_values(weight.grad, [6])
    hvd.barrier() if wait == "barrier" else hvd.allreduce(torch.ones(1))
    optimizer.step()
    step(optimizer, weight, 1)
    assert_values(weight, [-6 / hvd.size() - 1])


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("passes", [1, 2])
def test_join_with_uneven_data(passes, op):
    weight, unused, size = leaf(0), leaf(0), hvd.size()
    optimizer = descend(weight, unused, op=op)
    for _ in range(2):
        for _ in range(hvd.rank() + 1):
            step(optimizer, weight, *[hvd.rank() + 1] * passes)
        hvd.broadcast_parameters([weight], hvd.join())
    total = 2 * passes * sum(count**2 for count in range(1, size + 1))
    assert_values(weight, [-total if op == hvd.Sum else -total / size])
    assert unused.grad is None


def test_join_after_a_step_that_all_ranks_dropped():
    weight = leaf(0)
    optimizer = descend(weight)
    weight.backward()
    if hvd.rank() == 0:
        step(optimizer, weight, 4)
    hvd.broadcast_parameters([weight], hvd.join())
    step(optimizer, weight, 1)
    assert_values(weight, [-3])


def test_a_replaced_gradient_is_not_diluted_twice_by_a_joined_rank():
    weight = leaf(0)
    optimizer = descend(weight)
    if hvd.rank() == 0:
        weight.backward()
        weight.grad = weight.grad.clone()
        with pytest.raises(RuntimeError, match="replaced after backward"):
            optimizer.step()
    hvd.join()


@pytest.mark.parametrize("sparse_as_dense", [False, True])
def test_join_with_sparse_gradients(sparse_as_dense):
    weight = torch.nn.Parameter(torch.zeros(2, 1))
    optimizer = descend(weight, sparse_as_dense=sparse_as_dense)
    if hvd.rank() == 0:
        torch.nn.functional.embedding(torch.tensor([1]), weight, sparse=True).backward()
        optimizer.step()
        assert weight.grad.is_sparse
        assert_values(weight, [[0], [-0.5]])
    hvd.join()


def test_a_rank_that_has_left_is_reported_by_step():
    weight = leaf(0)
    optimizer = descend(weight)
    if hvd.rank() == 0:
        weight.backward()
        with pytest.raises(hvd.HorovodInternalError, match="rank 1"):
            optimizer.step()
        assert_values(weight, [0])
