"""What real scripts do between forward and step."""

import warnings

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import halay.torch as hvd
from tests.torch.training import assert_values, compare, counting_reductions, descend, leaf, mlp, random, sgd

pytestmark = pytest.mark.ranks(2)
each_linear_op = pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["Average", "Sum"])


@pytest.mark.parametrize("is_made_first", [True, False])
def test_schedulers(is_made_first):
    def script(run):
        plain = sgd(run.model.parameters())
        optimizer = plain if is_made_first else run.wrap(plain)
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
        if is_made_first:
            optimizer = run.wrap(plain)
        for step in range(6):
            optimizer.zero_grad()
            # Not backward(), so that only step() can reduce.
            parameters = list(run.model.parameters())
            for parameter, grad in zip(parameters, torch.autograd.grad(run.loss(step), parameters), strict=True):
                parameter.grad = grad
            optimizer.step()
            scheduler.step()

    assert compare(script) == 6


def test_step_hooks_run_once_and_see_reduced_gradients():
    weight, seen = leaf(0), []
    optimizer = optim.SGD([weight], lr=1)
    optimizer.register_step_pre_hook(lambda *_: seen.append(weight.grad.item()))
    optimizer = hvd.DistributedOptimizer(optimizer)
    optimizer.register_step_post_hook(lambda *_: seen.append(weight.item()))
    optimizer.load_state_dict(optimizer.state_dict())
    weight.grad = leaf(hvd.rank()).detach()
    optimizer.step()
    assert seen == [0.5, -0.5]


@pytest.mark.parametrize("style", ["plain", "synchronize", "skip_synchronize"])
def test_clipping_sees_the_reduced_gradient(style):
    weight = leaf(0, 0)
    optimizer = descend(weight)
    with counting_reductions() as counter, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        weight.backward(leaf(*[(6, 0), (0, 8)][hvd.rank()]))
        if style != "plain":
            optimizer.synchronize()
        nn.utils.clip_grad_norm_(weight, 1)
        if style == "skip_synchronize":
            with optimizer.skip_synchronize():
                optimizer.step()
        else:
            optimizer.step()
    assert weight.tolist() == pytest.approx([-0.6, -0.8])
    assert counter.call_count == 1
    assert ["skip_synchronize" in str(warning.message) for warning in caught] == [True] * (style == "synchronize")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("synchronizes", [False, True])
def test_an_overflow_on_one_rank_skips_the_step_on_all(synchronizes, fused):
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(optim.SGD([weight], lr=1, fused=fused))
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for grads, expected in (([1, float("inf")], 0), ([1, 3], -2)):
        optimizer.zero_grad()
        scaler.scale(weight * grads[hvd.rank()]).backward()
        if synchronizes:
            optimizer.synchronize()
            scaler.unscale_(optimizer)
            with optimizer.skip_synchronize():
                scaler.step(optimizer)
        else:
            scaler.step(optimizer)
        scaler.update()
        assert (weight.item(), scaler.get_scale()) == (expected, 512)


def test_autocast():
    def script(run):
        run.train(forward=torch.autocast("cpu", torch.bfloat16)(run.model.forward))

    compare(script, lambda: mlp().float(), tolerance=5e-3)


@pytest.mark.parametrize("set_to_none", [True, False])
@each_linear_op
def test_zero_grad(op, set_to_none):
    def script(run):
        optimizer = run.optimizer()
        for step in range(4):
            run.loss(step + 10).backward()
            optimizer.zero_grad(set_to_none=set_to_none)
            run.loss(step).backward()
            optimizer.step()

    compare(script, op=op)


@each_linear_op
def test_gradients_copied_in_by_hand(op):
    def script(run):
        optimizer, parameters = run.optimizer(), list(run.model.parameters())
        run.train(optimizer, [0])
        for step in range(1, 4):
            for parameter, grad in zip(parameters, torch.autograd.grad(run.loss(step), parameters), strict=True):
                parameter.grad.data.copy_(grad)
            optimizer.step()

    assert compare(script, op=op) == 4


@pytest.mark.parametrize("count", [4, 1 << 19])
@pytest.mark.parametrize("by_hand", [False, True])
def test_gradients_that_share_memory(by_hand, count):
    """Autograd may give several parameters views of one tensor, and gives a summed one an expanded gradient."""
    a, b, tail, summed = parameters = [nn.Parameter(torch.zeros(n)) for n in (count, count, count - 1, count)]
    optimizer = descend(*parameters, op=hvd.Sum)
    weights = torch.arange(float(count))
    joined = a.view(-1, 1) + b.view(-1, 1) + torch.cat([torch.zeros(1), tail]).view(-1, 1)
    # Rank 1's gradients share nothing.
    loss = (
        (joined.view(-1) * weights).sum() + summed.sum() if hvd.rank() == 0 else (a * weights + summed * weights).sum()
    )
    if by_hand:
        for parameter, grad in zip(parameters, torch.autograd.grad(loss, parameters, allow_unused=True), strict=True):
            parameter.grad = grad
    else:
        loss.backward()
    optimizer.step()
    torch.testing.assert_close([-p for p in parameters], [2 * weights, weights, weights[1:], weights + 1])


def test_a_replaced_gradient_is_averaged_again():
    weight = leaf(0)
    optimizer = descend(weight)
    (weight * hvd.rank()).backward()
    weight.grad = weight.grad + 4 * hvd.rank()
    optimizer.step()
    assert_values(weight, [-2.5])


def test_autograd_grad_leaves_summed_gradients_alone():
    weight = leaf(0)
    optimizer = descend(weight, op=hvd.Sum)
    weight.backward()
    torch.autograd.grad(weight * 5, weight)
    assert_values(weight.grad, [2])
    optimizer.step()
    assert_values(weight, [-2])


def test_a_replaced_sum_is_refused():
    weight = leaf(0)
    optimizer = descend(weight, op=hvd.Sum)
    weight.backward()
    weight.grad = weight.grad / 4
    with pytest.raises(RuntimeError, match="replaced after backward"):
        optimizer.step()
    with optimizer.skip_synchronize():
        optimizer.step()
    assert_values(weight, [-0.5])


@each_linear_op
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_reduces_once(use_reentrant, op):
    def script(run):
        def inner(x):
            return checkpoint(run.model[0], x, use_reentrant=use_reentrant).tanh()

        def forward(x):
            hidden = checkpoint(inner, x.clone().requires_grad_(), use_reentrant=use_reentrant)
            return checkpoint(run.model[2], hidden + inner(x.clone().requires_grad_()), use_reentrant=use_reentrant)

        run.train(forward=forward)

    assert compare(script, op=op) == 5


@each_linear_op
def test_a_backward_that_raises_halfway(op):
    def broken(model, x):
        hidden = model[0](x)
        hidden.register_hook(lambda grad: 1 // 0)
        return model[2](hidden)

    def script(run):
        optimizer = run.optimizer()
        for step in range(3):
            if hvd.rank() == step % 2:
                with pytest.raises(ZeroDivisionError):
                    run.loss(step, lambda x: broken(run.model, x)).backward()
            run.train(optimizer, [step])

    assert compare(script, op=op) == 3


@each_linear_op
def test_a_gan(op):
    def script(run):
        generator, critic = run.model
        generator_optimizer, critic_optimizer = (run.optimizer(part.parameters()) for part in run.model)
        for step in range(4):
            critic_optimizer.zero_grad()
            run.loss(step, critic).backward()
            run.loss(step + 10, lambda x: critic(generator(x).detach())).backward()
            critic_optimizer.step()
            run.train(generator_optimizer, [step + 20])

    compare(script, lambda: nn.Sequential(nn.Linear(4, 4).double(), mlp()), op=op)


def test_ranks_may_reach_two_optimizers_in_different_orders():
    a, b = leaf(0), leaf(0)
    optimizers = [descend(a), descend(b)]
    terms = [parameter * (hvd.rank() + 1) * factor for parameter, factor in [(a, 1), (b, 10)][:: 1 - 2 * hvd.rank()]]
    sum(terms).backward()
    assert_values(torch.cat([a.grad, b.grad]), [1.5, 15])
    for optimizer in optimizers:
        optimizer.step()
    assert_values(torch.cat([a, b]), [-1.5, -15])


@each_linear_op
@pytest.mark.parametrize("order", [(0, 1), (1, 0), (0,), (1,)], ids=str)
def test_optimizers_that_share_parameters(order, op):
    def script(run):
        parameters = list(run.model.parameters())
        optimizers = [run.optimizer(parameters[:3]), run.optimizer(parameters[1:])]
        for step in range(3):
            run.model.zero_grad()
            run.loss(step).backward()
            for index in order:
                optimizers[index].step()

    compare(script, op=op)


@each_linear_op
def test_an_older_optimizer_reduces_gradients_that_are_copied_in(op):
    weight = leaf(0)
    older, _ = descend(weight, op=op), descend(weight, op=op)
    weight.grad = torch.zeros_like(weight)
    for _ in range(2):
        weight.grad.fill_(hvd.rank())
        older.step()
    assert_values(weight, [-2 if op == hvd.Sum else -1])


def test_a_shared_parameter_needs_one_op():
    weight = leaf(0)
    older, _ = descend(weight), descend(weight, op=hvd.Sum)
    weight.backward()
    with pytest.raises(ValueError, match="also in a newer DistributedOptimizer"):
        older.step()


@each_linear_op
def test_wrapping_again_reduces_once(op):
    def script(run):
        optimizer = run.optimizer()
        run.train(optimizer, range(2))
        run.train(run.wrap(optimizer), range(2, 4))
        run.train(run.optimizer(), range(4, 6))

    assert compare(script, op=op) == 6


@each_linear_op
def test_a_gradient_penalty(op):
    def script(run):
        def forward(x):
            x = x.clone().requires_grad_()
            return torch.autograd.grad(run.model(x).sum(), x, create_graph=True)[0] @ random(4, 2)

        run.train(forward=forward)

    assert compare(script, op=op) == 5
