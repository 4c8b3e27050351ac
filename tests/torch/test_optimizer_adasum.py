"""op=Adasum: the ranks equal one process that steps a copy for each, and combines the changes as the paper does."""

import copy
import functools

import pytest
import torch
from torch import nn, optim

import halay.torch as hvd
from tests.devices.path import on_device_path
from tests.torch.training import assert_same_on_all_ranks, assert_values, descend, leaf, mlp, random, seeded, sgd

pytestmark = pytest.mark.ranks(2)


def adasum(changes):
    if len(changes) == 1:
        return changes[0]
    a, b = adasum(changes[: len(changes) // 2]), adasum(changes[len(changes) // 2 :])
    dot = (a * b).sum()
    return sum((1 - dot / (2 * each.square().sum())) * each for each in (a, b) if each.any()) + torch.zeros_like(a)


def local_step(model, optimizer, step, rank, passes, uses_closure):
    def closure():
        optimizer.zero_grad()
        for number in range(passes):
            loss = model(random(5, 4, seed=100 * step + 10 * number + rank)).sub(1).square().mean()
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        return loss

    if uses_closure:
        assert optimizer.step(closure) > 0
    else:
        closure()
        optimizer.step()


def compare(make_optimizer=sgd, uses_closure=False, tolerance=1e-10, **options):
    passes, model = options.get("backward_passes_per_step", 1), seeded(mlp)
    model.unused = leaf(1, 2)
    copies = [copy.deepcopy(model) for _ in range(hvd.size())]
    optimizers = [make_optimizer(each.parameters()) for each in copies]
    optimizer = make_optimizer(model.parameters())
    hvd.DistributedOptimizer(optimizer, model.named_parameters(), op=hvd.Adasum, **options)
    hvd.broadcast_optimizer_state(optimizer, 0)
    for step in range(4):
        local_step(model, optimizer, step, hvd.rank(), passes, uses_closure)
        starts = copy.deepcopy(copies[0].state_dict())
        for rank, pair in enumerate(zip(copies, optimizers, strict=True)):
            local_step(*pair, step, rank, passes, uses_closure)
        ends = {name: at + adasum([each.state_dict()[name] - at for each in copies]) for name, at in starts.items()}
        for each in copies:
            each.load_state_dict(ends)
    torch.testing.assert_close(model.state_dict(), ends, rtol=tolerance, atol=tolerance)
    assert_same_on_all_ranks(model.state_dict())


@pytest.mark.ranks(1, 2, 4)
def test_the_changes_of_each_tensor_are_combined():
    compare()
    compare(functools.partial(optim.Adam, lr=0.05), backward_passes_per_step=3)
    compare(uses_closure=True)
    compare(functools.partial(optim.LBFGS, lr=0.1, max_iter=2), uses_closure=True, tolerance=1e-7)
    compare(compression=hvd.Compression.fp16, tolerance=1e-3)


@on_device_path(3)
def test_the_devices_of_one_host_average_their_changes():
    weight = leaf(0, 0, 0)
    optimizer = descend(weight, op=hvd.Adasum)
    weight[hvd.rank()].backward()
    optimizer.step()
    assert_values(weight, [-1 / 3] * 3)


def test_orthogonal_changes_add_and_parallel_ones_average_before_the_hooks_run():
    orthogonal, parallel, lone, seen = leaf(0, 0), leaf(0, 0), leaf(0), []
    optimizer = descend(orthogonal, parallel, lone, op=hvd.Adasum)
    optimizer.register_step_post_hook(lambda *_: seen.append(torch.cat([orthogonal, parallel, lone])))
    (orthogonal[hvd.rank()] + parallel.sum() + (lone.sum() if hvd.rank() else 0)).backward()
    optimizer.synchronize()
    assert_values(orthogonal.grad, [1 - hvd.rank(), hvd.rank()])
    optimizer.step()
    assert_values(torch.cat(seen), [-1] * 5)
    with pytest.raises(AssertionError, match="Leave out skip_synchronize"), optimizer.skip_synchronize():
        pass


@pytest.mark.parametrize("fused", [False, True])
def test_a_rank_that_overflows_adds_no_change(fused):
    weight, scaler = nn.Parameter(torch.zeros(2)), torch.amp.GradScaler("cpu")
    optimizer = hvd.DistributedOptimizer(optim.SGD([weight], lr=1, fused=fused), op=hvd.Adasum)
    for factor, expected in [(torch.inf, [-1, 0]), (1, [-2, -1]), (1, [-2.5, -1.5])]:
        if expected[0] == -2.5:
            hvd.DistributedOptimizer(optimizer)
            scaler = torch.amp.GradScaler("cpu")
        optimizer.zero_grad()
        scaler.scale(weight[hvd.rank()] * (factor if hvd.rank() else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert_values(weight, expected)


def test_an_optimizer_that_replaces_data():
    class Replacing(optim.SGD):
        def step(self):
            weight.data = weight.data - weight.grad

    weight = leaf(5, 5)
    optimizer = hvd.DistributedOptimizer(Replacing([weight], lr=1), op=hvd.Adasum)
    weight[hvd.rank()].backward()
    optimizer.step()
    assert_values(weight, [4, 4])


def test_parameters_that_share_memory():
    weight = leaf(5, 5)
    tied = nn.Parameter(weight.data)
    optimizer = descend(weight, tied, op=hvd.Adasum)
    (weight + tied)[hvd.rank()].backward()
    optimizer.step()
    assert_values(weight, [3, 3])


@pytest.mark.ranks(4)
def test_on_a_process_set():
    weight = leaf(0, 0, 0, 0)
    optimizer = descend(weight, op=hvd.Adasum, process_set=hvd.add_process_set([0, 2, 3]))
    weight[min(hvd.rank(), 2)].backward()
    optimizer.step()
    # Ranks 0 and 2 give (1, 0, 1, 0). Beside rank 3's (0, 0, 1, 0), the weights are 3/4 and 1/2.
    assert_values(weight, [0, -1, 0, 0] if hvd.rank() == 1 else [-0.75, 0, -1.25, 0])


def test_a_joined_rank_adds_no_change():
    weight = leaf(0, 0)
    optimizer = descend(weight, op=hvd.Adasum)
    if hvd.rank() == 0:
        weight.sum().backward()
        optimizer.step()
        assert_values(weight, [-1, -1])
    hvd.join()


def test_a_step_that_fails_leaves_the_weights():
    weight = leaf(*[5] * (1 + hvd.rank()))
    optimizer = descend(weight, op=hvd.Adasum)
    weight.sum().backward()
    with pytest.raises(hvd.MismatchError, match="shape"):
        optimizer.step()
    assert weight.eq(5).all()
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: (weight.data.zero_(), 1 / 0))
    assert weight.eq(5).all()
    with pytest.raises(ValueError, match="only with op=hvd.Average"):
        descend(weight, op=hvd.Adasum, gradient_predivide_factor=2)
