"""Saving, copying and collecting an optimizer."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import optim

import halay.torch as hvd
from tests.torch.training import assert_values, compare, descend, leaf, mlp

pytestmark = pytest.mark.ranks(2)


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def test_state_dict_is_the_plain_optimizer_s():
    def script(run):
        first, plain, second = run.optimizer(), optim.Adam(run.model.parameters()), run.optimizer()
        assert isinstance(first, optim.Adam)
        run.train(first, range(3))
        plain.load_state_dict(through_a_file(first.state_dict(), weights_only=True))
        second.load_state_dict(plain.state_dict())
        run.train(second, range(3, 6))

    compare(script, make_optimizer=optim.Adam)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("how", ["deepcopy", "torch.save"])
def test_a_copy_still_reduces(how, op):
    def script(run):
        optimizer = run.optimizer()
        optim.lr_scheduler.StepLR(optimizer, 1)
        run.train(optimizer, range(2))
        pair = (run.model, optimizer)
        run.model, optimizer = copy.deepcopy(pair) if how == "deepcopy" else through_a_file(pair, weights_only=False)
        run.train(optimizer, range(2, 4))

    assert compare(script, make_optimizer=optim.Adam, op=op) == 4


def test_a_copy_of_the_model_alone_stays_local():
    weight = leaf(0)
    descend(weight)
    for twin in (copy.deepcopy(weight), through_a_file(weight, weights_only=True)):
        (twin * hvd.rank()).backward()
        assert_values(twin.grad, [hvd.rank()])


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("steps", [0, 2])
def test_model_and_optimizer_are_collected(steps, op):
    def train():
        model = mlp()
        optimizer = descend(*model.parameters(), op=op)
        hvd.broadcast_optimizer_state(optimizer, 0)
        for _ in range(steps):
            model(torch.ones(4, dtype=torch.float64)).sum().backward()
            optimizer.step()
        return [weakref.ref(item) for item in (model, optimizer, model[0].weight, model[0].weight.grad)]

    references = train()
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_collecting_an_optimizer_does_not_change_backward():
    weight = leaf(0)
    descend(weight)
    if hvd.rank() == 0:
        gc.collect()
    (weight * hvd.rank()).backward()
    assert_values(weight.grad, [0.5])


def test_an_optimizer_outlives_shutdown():
    def script(run):
        optimizer = run.optimizer()
        run.train(optimizer, range(2))
        hvd.shutdown()
        run.model(torch.ones(4, dtype=torch.float64)).sum().backward()
        hvd.init()
        run.train(optimizer, range(2, 4))

    assert compare(script) == 4
