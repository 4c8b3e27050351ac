"""Parameters that are unused, frozen, tied, lazy, added or converted."""

import pytest
import torch
from torch import nn, optim

import halay.torch as hvd
from tests.torch.training import assert_values, compare, descend, leaf, mlp, sgd

pytestmark = pytest.mark.ranks(2)
each_linear_op = pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["Average", "Sum"])


def train_with_clipping(run, optimizer, steps):
    """Clipping gives another result unless the gradients are reduced by the end of backward()."""
    for step in steps:
        optimizer.zero_grad()
        run.loss(step).backward()
        nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
        optimizer.step()


def test_unused_parameters():
    a, b, c = leaf(1), leaf(1), leaf(1)
    optimizer = hvd.DistributedOptimizer(optim.SGD([a, b, c], lr=0.1, weight_decay=0.5))
    (2 * a if hvd.rank() else 2 * a + 4 * b).backward()
    optimizer.step()
    assert_values(torch.cat([a, b, c]), [0.75, 0.75, 1])
    assert c.grad is None


@each_linear_op
def test_frozen_then_thawed(op):
    def script(run):
        run.model[0].requires_grad_(False)
        optimizer = run.optimizer()
        assert not run.model[0].weight.requires_grad
        train_with_clipping(run, optimizer, range(2))
        assert run.model[0].weight.grad is None
        run.model[0].requires_grad_(True)
        run.model[2].requires_grad_(False)
        train_with_clipping(run, optimizer, range(2, 4))

    assert compare(script, op=op) == 4


def test_integer_and_complex_parameters():
    count, phase = nn.Parameter(torch.tensor([3]), requires_grad=False), nn.Parameter(torch.tensor([0j]))
    optimizer = descend(count, phase)
    phase.conj().backward(torch.tensor([1 + 2j * hvd.rank()]))
    optimizer.step()
    assert (count.item(), phase.item()) == (3, -1 + 1j)


@each_linear_op
def test_tied(op):
    def tied():
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 2)).double()
        model[2].weight = model[0].weight
        return model

    compare(make_model=tied, op=op)


@each_linear_op
def test_lazy(op):
    def lazy():
        model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.LazyLinear(2)).double()
        model[1].never_called = nn.LazyLinear(3)
        return model

    assert compare(lambda run: train_with_clipping(run, run.optimizer(), range(3)), lazy, op=op) == 3


@each_linear_op
def test_add_param_group(op):
    def script(run):
        run.model[0].requires_grad_(False)
        optimizer = run.optimizer(run.model[2].parameters())
        train_with_clipping(run, optimizer, range(2))
        optimizer.add_param_group({"params": run.model[0].requires_grad_().parameters(), "lr": 0.2})
        train_with_clipping(run, optimizer, range(2, 4))

    assert compare(script, op=op) == 4


@each_linear_op
def test_param_groups_edited_by_hand(op):
    def script(run):
        optimizer = run.optimizer(run.model[2].parameters())
        run.train(optimizer, range(2))
        run.model.zero_grad()
        run.loss(2).backward()
        optimizer.param_groups[0]["params"][:1] = run.model[0].parameters()
        optimizer.step()
        run.train(optimizer, range(3, 5))

    compare(script, op=op)


def test_names_pair_parameters_that_are_listed_in_different_orders():
    compare(lambda run: run.train(run.optimizer(list(run.model.parameters())[:: 1 - 2 * hvd.rank()])))


@each_linear_op
def test_a_model_converted_after_wrapping(op):
    def script(run):
        optimizer = run.wrap(optim.SGD(run.model.parameters(), lr=0.1))
        run.train(optimizer, [0])
        run.model.double()
        for step in range(3):
            run.loss(step + 10).backward()
            nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
            optimizer.step()

    assert compare(script, lambda: mlp().float(), tolerance=1e-6, op=op) == 4


def test_channels_last_on_one_rank():
    def script(run):
        if hvd.rank():
            run.model.to(memory_format=torch.channels_last)
        run.train(forward=lambda x: run.model(torch.cat([x, x.square()], 1).view(-1, 2, 2, 2)).flatten(1))

    compare(script, lambda: nn.Conv2d(2, 2, 2).double())


def test_mismatched_models_name_the_parameter():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3 + hvd.rank(), bias=False))
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), model.named_parameters())
    before = model[0].weight.tolist()
    model(torch.ones(2)).sum().backward()
    with pytest.raises(hvd.MismatchError, match=r'"1.weight".*\(3, 2\).*\(4, 2\)'):
        optimizer.step()
    model(torch.ones(2)).sum().backward()
    with pytest.raises(hvd.MismatchError), optimizer.skip_synchronize():
        optimizer.step()
    assert model[0].weight.tolist() == before
    compare()
