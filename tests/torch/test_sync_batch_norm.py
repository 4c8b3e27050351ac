"""SyncBatchNorm against torch's batch norm on the joined batch."""

import pytest
import torch
from torch import nn

import halay.torch as hvd
from tests.torch.training import assert_same_on_all_ranks, assert_values, compare, random

pytestmark = pytest.mark.ranks(2)


def check(rows, trailing=(), dtype=torch.float64, layer_dtype=None, offset=0, tolerance=1e-10, **options):
    kind = {0: nn.BatchNorm1d, 1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}[len(trailing)]
    layer, plain = hvd.SyncBatchNorm(3, **options).to(layer_dtype or dtype), kind(3, **options).double()
    for module in (layer, plain):
        for parameter in module.parameters():
            parameter.data.copy_(torch.tensor([0.5, -2, 1.5]))

    def assert_close(actual, expected):
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False)

    for step, is_training in enumerate([True, True, False]):
        batch, grad = (
            (random(sum(rows), 3, *trailing, seed=step + n) + add).to(dtype) for n, add in ((0, offset), (9, 0))
        )
        mine, whole = batch.split(rows)[hvd.rank()].clone().requires_grad_(), batch.double().requires_grad_()
        output, expected = layer.train(is_training)(mine), plain.train(is_training)(whole)
        output.backward(grad.split(rows)[hvd.rank()])
        expected.backward(grad.double())
        assert output.dtype is dtype
        assert_close(output, expected.split(rows)[hvd.rank()])
        assert_close(mine.grad, whole.grad.split(rows)[hvd.rank()])
        totals = [hvd.allreduce(parameter.grad, op=hvd.Sum) for parameter in layer.parameters()]
        assert_close(totals, [parameter.grad for parameter in plain.parameters()])
        assert_close(layer.state_dict(), plain.state_dict())
        assert_same_on_all_ranks(layer.state_dict())


@pytest.mark.ranks(1, 2, 3)
def test_equal_unequal_and_empty_batches():
    for rows in ([4, 4, 4], [5, 1, 2], [3, 0, 1]):
        for trailing in [(), (2,), (2, 3), (2, 1, 2)]:
            check(rows[: hvd.size()], trailing)


@pytest.mark.parametrize(
    "options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}, {"eps": 0.5}], ids=str
)
def test_options(options):
    check([3, 2], (2,), **options)


@pytest.mark.parametrize("layer_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_bfloat16(layer_dtype):
    check([3, 2], (2,), torch.bfloat16, layer_dtype, tolerance=0.04)


def test_a_large_mean_does_not_swallow_the_variance():
    check([30, 20], dtype=torch.float32, offset=3000, tolerance=5e-3)


def test_in_a_model_that_works_in_place():
    def model():
        return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.ReLU(inplace=True), nn.Linear(3, 2)).double()

    def script(run):
        if run.ranks:
            run.model[1] = hvd.SyncBatchNorm(3).double()
        run.train()

    compare(script, model)


def test_a_joined_rank_adds_no_rows():
    if hvd.rank() == 1:
        mine, whole = (random(4, 3).requires_grad_() for _ in range(2))
        output, expected = hvd.SyncBatchNorm(3).double()(mine), nn.BatchNorm1d(3).double()(whole)
        torch.autograd.backward([output, expected], [random(4, 3, seed=1)] * 2)
        torch.testing.assert_close([output, mine.grad], [expected, whole.grad])
    hvd.join()


def test_evaluation_needs_no_other_rank():
    if hvd.rank() == 0:
        assert_values(hvd.SyncBatchNorm(1, eps=3).eval()(torch.tensor([[4.0]])), [[2]])


def test_bad_input_raises_on_every_rank():
    layer = hvd.SyncBatchNorm(3)
    with pytest.raises(ValueError, match="more than 1 value"):
        layer(torch.ones(hvd.rank(), 3))
    with pytest.raises(ValueError if hvd.rank() else hvd.MismatchError, match=r"got \(2, 4\)"):
        layer(torch.ones(2, 3 + hvd.rank()))
    assert layer.num_batches_tracked == 0
    check([2, 2])
