"""broadcast_parameters and broadcast_optimizer_state."""

import copy

import pytest
import torch
from torch import nn, optim

import halay.torch as hvd
from tests.torch.training import assert_same, assert_values, compare, leaf, mlp, random, seeded

pytestmark = pytest.mark.ranks(2)

OPTIMIZERS = [
    kind
    for kind in vars(optim).values()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and kind is not optim.Optimizer
]


def varied_model():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Conv2d(2, 3, 2))
    model[2].weight = model[0].weight
    model[:2](torch.randn(2, 2, 3, 3))
    model.register_buffer("mask", torch.rand(5) > 0.5)
    model.register_buffer("positions", torch.randint(99, (4,)).expand(2, 4))
    return model


@pytest.mark.parametrize("method", ["state_dict", "named_parameters", "parameters"])
def test_broadcast_parameters(method):
    model, root = seeded(varied_model, hvd.rank()), seeded(varied_model, 1)
    if hvd.rank() == 0:
        model.to(memory_format=torch.channels_last)
    hvd.broadcast_parameters(getattr(model, method)(), 1)
    assert_same(list(model.parameters()), list(root.parameters()))
    if method == "state_dict":
        assert_same(model.state_dict(), root.state_dict())


@pytest.mark.parametrize("container", [dict, list])
def test_names_pair_tensors_that_are_listed_in_different_orders(container):
    named = [("a", leaf(1 - hvd.rank())), ("b", leaf(2 - 2 * hvd.rank()))]
    hvd.broadcast_parameters(container(named[:: 1 - 2 * hvd.rank()]), 0)
    assert [tensor.item() for _, tensor in named] == [1, 2]


def test_broadcast_parameters_explains_bad_input():
    for bad, message in [
        (nn.Linear(2, 2), "not a Linear"),
        ({"epoch": 3}, '"epoch".*broadcast_object'),
        (nn.LazyLinear(2).state_dict(), "lazy module"),
        ({"bias": torch.ones(3)}, r'"bias".*\(2,\).*\(3,\)'),
    ]:
        with pytest.raises((TypeError, ValueError, hvd.MismatchError), match=message):
            hvd.broadcast_parameters(bad if hvd.rank() else {"bias": torch.ones(2)}, 0)


def take_step(optimizer, seed):
    (weight,) = optimizer.param_groups[0]["params"]

    def closure():
        optimizer.zero_grad()
        rows = nn.functional.embedding(torch.tensor([0, 2]), weight, sparse=isinstance(optimizer, optim.SparseAdam))
        loss = (rows - random(2, 2, seed=seed)).pow(4).sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    return weight


def trained(kind, rank, steps):
    options = {"momentum": 0.9} if kind is optim.SGD else {}
    optimizer = kind([nn.Parameter(random(3, 2))], lr=0.01 * (rank + 1), **options)
    for step in range(steps):
        take_step(optimizer, 10 * rank + step)
    return optimizer


@pytest.mark.parametrize("steps", [(0, 0), (0, 2), (2, 0), (1, 2)], ids=str)
def test_every_optimizer_goes_on_as_the_root_s_would(steps):
    assert len(OPTIMIZERS) >= 13
    for kind in OPTIMIZERS:
        optimizer, root = trained(kind, hvd.rank(), steps[hvd.rank()]), trained(kind, 1, steps[1])
        (weight,) = optimizer.param_groups[0]["params"]
        before = weight.clone()
        hvd.broadcast_optimizer_state(optimizer, 1)
        assert_same(weight, before)
        assert len(optimizer.state) == len(root.state)
        hvd.broadcast_parameters([weight], 1)
        assert_same(take_step(optimizer, 99), take_step(root, 99))


def test_sparse_state_and_a_tensor_as_learning_rate():
    def make(rank):
        weight = nn.Parameter(torch.zeros(4, 2))
        optimizer = optim.SGD([weight], lr=torch.tensor(rank + 1.0), momentum=0.9)
        nn.functional.embedding(torch.tensor([3, rank, 3]), weight, sparse=True).sum().backward()
        optimizer.step()
        return optimizer

    optimizer, root = make(hvd.rank()), make(1)
    hvd.broadcast_optimizer_state(optimizer, 1)
    assert_values(optimizer.param_groups[0]["lr"], 2)
    assert_same(*(each.state_dict()["state"][0]["momentum_buffer"].to_dense() for each in (optimizer, root)))


@pytest.mark.parametrize("root_format", [torch.channels_last, torch.contiguous_format], ids=str)
def test_state_is_laid_out_as_this_rank_s_parameter(root_format):
    """A fused step walks through the memory of both, and ignores their strides."""

    def make(memory_format):
        weight = nn.Parameter(random(2, 3, 2, 2).contiguous(memory_format=memory_format))
        return weight, optim.Adam([weight], lr=0.1, fused=True)

    def step(weight, optimizer):
        optimizer.zero_grad()
        weight.pow(3).sum().backward()
        optimizer.step()

    root, mine = make(root_format), make(torch.channels_last if hvd.rank() else root_format)
    step(*root)
    step(*mine)
    hvd.broadcast_optimizer_state(mine[1], 0)
    step(*root)
    step(*mine)
    torch.testing.assert_close(mine[0], root[0])


def test_state_follows_the_names_of_the_parameters():
    named = [("a", leaf(0)), ("b", leaf(0))]
    listed = named[:: 1 - 2 * hvd.rank()]
    optimizer = hvd.DistributedOptimizer(optim.SGD(listed, momentum=0.9), listed)
    if hvd.rank() == 0:
        optimizer.state.update({parameter: {"owner": name} for name, parameter in named})
    hvd.broadcast_optimizer_state(optimizer, 0)
    assert [optimizer.state[parameter]["owner"] for _, parameter in named] == ["a", "b"]
    assert optimizer.param_groups[0]["param_names"] == [name for name, _ in listed]


def test_different_optimizers_are_refused():
    with pytest.raises(hvd.MismatchError, match=r"SGD.*Adam"):
        hvd.broadcast_optimizer_state([optim.SGD, optim.Adam][hvd.rank()]([leaf(0)]), 0)
    with pytest.raises(hvd.MismatchError, match=r"\(1,\).*\(2,\)"):
        hvd.broadcast_optimizer_state(optim.SGD([leaf(*range(hvd.rank() + 1))]), 0)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("is_wrapped", [True, False])
@pytest.mark.parametrize("clearing", ["none", "optimizer", "model", "by hand"])
def test_placeholders_decay_no_unused_parameter(clearing, is_wrapped):
    model = nn.ParameterList([leaf(1), leaf(1), leaf(1)])
    optimizer = optim.SGD(model.parameters(), lr=0.1, weight_decay=0.5)
    if is_wrapped:
        hvd.DistributedOptimizer(optimizer)
    hvd.broadcast_optimizer_state(optimizer, 0)
    if clearing == "by hand":
        for parameter in model:
            parameter.grad.data.zero_()
    elif clearing != "none":
        {"optimizer": optimizer, "model": model}[clearing].zero_grad(set_to_none=False)
    (model[0] + 0 * model[1]).backward()
    optimizer.step()
    assert_values(torch.cat(list(model)), [0.85, 0.95, 1])
    assert model[2].grad is None


def test_a_placeholder_that_is_filled_by_hand_counts():
    weight = leaf(0)
    optimizer = hvd.DistributedOptimizer(optim.SGD([weight], lr=1))
    hvd.broadcast_optimizer_state(optimizer, 0)
    weight.grad.data.fill_(hvd.rank())
    optimizer.step()
    assert_values(weight, [-0.5])


@pytest.mark.parametrize("kind", [optim.SGD, optim.SparseAdam])
def test_a_sparse_embedding_gets_a_sparse_placeholder(kind):
    model = nn.ModuleList([nn.Embedding(3, 1, sparse=True) for _ in range(2)])
    optimizer = hvd.DistributedOptimizer(kind(model.parameters()))
    hvd.broadcast_optimizer_state(optimizer, 0, model)
    model[0](torch.tensor([hvd.rank()])).backward()
    optimizer.step()
    assert model[0].weight.grad.is_sparse
    assert_values(model[0].weight.grad.to_dense(), [[0.5], [0.5], [0]])
    assert model[1].weight.grad is None


def test_resuming_from_the_root_s_checkpoint():
    def script(run):
        optimizer = run.optimizer()
        run.train(optimizer, range(3))
        saved = copy.deepcopy((run.model.state_dict(), optimizer.state_dict()))
        run.model = seeded(mlp, 1 + hvd.rank())
        optimizer = run.optimizer()
        if run.ranks is None or hvd.rank() == 0:
            run.model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        if run.ranks:
            hvd.broadcast_parameters(run.model.state_dict(), 0)
            hvd.broadcast_optimizer_state(optimizer, 0)
        run.train(optimizer, range(3, 6))

    compare(script, make_optimizer=optim.AdamW)
