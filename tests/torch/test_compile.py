"""torch.compile around Halay's calls."""

import pytest
import torch
from torch import nn, optim

import halay.torch as hvd
from tests.torch.training import assert_values, compare, random

pytestmark = pytest.mark.ranks(2)


def compiled(function, graphs, backend="aot_eager"):
    """Adds each captured graph to `graphs`, which shows that something was compiled, and how often."""

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    return torch.compile(function, backend=counting)


def test_a_model():
    def script(run):
        graphs = []
        run.train(forward=compiled(run.model, graphs))
        assert len(graphs) == 1

    assert compare(script) == 5


def test_a_function_that_calls_collectives():
    def function(x):
        total = hvd.allreduce(x * 2, op=hvd.Sum) + 1
        handle = hvd.allreduce_async_(total.detach() * 1, op=hvd.Sum)
        hvd.barrier()
        return hvd.allgather(total * hvd.synchronize(handle)) + hvd.broadcast_object(hvd.rank(), 1)

    graphs = []
    fast = compiled(function, graphs)
    for value in (1.0, 2.0, 3.0):
        count = len(graphs)
        x = torch.tensor([value], requires_grad=True)
        output, total = fast(x), 4 * value + 1
        output.sum().backward()
        assert_values(output, [2 * total**2 + 1] * 2)
        assert_values(x.grad, [8 * total])
    assert 0 < count == len(graphs)


def whole_step(run, backend):
    optimizer, graphs = run.optimizer(), []

    def step(inputs):
        optimizer.zero_grad()
        run.model(inputs).square().mean().backward()
        optimizer.step()

    fast = compiled(step, graphs, backend) if run.ranks else step
    for seed in range(5):
        count = len(graphs)
        fast(run.share(random(12, 4, seed=seed)))
    assert count == len(graphs) >= bool(run.ranks)


def linear():
    return nn.Sequential(nn.Linear(4, 2)).double()


def test_a_whole_step():
    assert compare(lambda run: whole_step(run, "aot_eager"), linear) == 5


@pytest.mark.slow
@pytest.mark.ranks(2, seconds=400)
def test_a_whole_step_with_inductor():
    assert compare(lambda run: whole_step(run, "inductor"), linear) == 5


@pytest.mark.parametrize("has_scheduler", [False, True])
def test_optimizer_step(has_scheduler):
    def script(run):
        optimizer, graphs = run.optimizer(), []
        if has_scheduler:
            optim.lr_scheduler.StepLR(optimizer, 1)
        step = compiled(optimizer.step, graphs) if run.ranks else optimizer.step
        for number in range(5):
            count = len(graphs)
            optimizer.zero_grad()
            run.loss(number).backward()
            step()
        assert count == len(graphs) >= bool(run.ranks)

    assert compare(script, linear, optim.Adam, tolerance=1e-6, backward_passes_per_step=2) == 5


def test_sync_batch_norm():
    x = torch.tensor([[1.0]]) + 2 * hvd.rank()
    x.requires_grad_()
    layer = hvd.SyncBatchNorm(1, eps=1e-12)
    output = compiled(lambda x: layer(x * 2) * 3, [])(x)
    output.sum().backward()
    assert_values(output, [[6 * hvd.rank() - 3]])
    assert_values(layer.running_mean, [0.4])
    assert_values(layer.bias.grad, [3])
