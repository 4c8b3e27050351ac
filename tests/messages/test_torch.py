"""The same calls on torch's tensors, and the gradients of those that have one."""

import pytest
import torch

import halay.torch as hvd

AS_A_DEVICE = {"device": {"HALAY_DEVICE_BACKENDS": "cpu:gloo"}}


def exchange():
    peer = 1 - hvd.rank()

    def sent(rank):
        return [
            torch.arange(6.0, dtype=torch.bfloat16).reshape(2, 3).t() + rank,
            torch.tensor([1 + 2j * (rank + 1)]).conj(),
            torch.full((2,), 1.0 + rank, requires_grad=True),
        ]

    targets = [torch.zeros(3, 4, dtype=torch.bfloat16)[:, ::2], torch.tensor([0j]).conj(), torch.zeros(2)]
    for own, theirs, target in zip(sent(hvd.rank()), sent(peer), targets, strict=True):
        handle = hvd.recv_async(target)
        hvd.send(own, peer)
        assert hvd.synchronize(handle) == peer
        assert torch.equal(target, theirs) and not target.requires_grad


@pytest.mark.ranks(2)
def test_messages():
    exchange()


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_inside_a_compiled_function():
    @torch.compile(backend="eager")
    def step(x, peer):
        hvd.send(x * 2, peer)
        hvd.recv(got := torch.empty(2), peer)
        return hvd.gather(got + 1, 0)

    for _ in range(2):
        result = step(torch.full((2,), float(hvd.rank())), 1 - hvd.rank())
        assert result.tolist() == [[3, 3, 1, 1], []][hvd.rank()]


@pytest.mark.slow
@pytest.mark.ranks(2, environments=AS_A_DEVICE)
def test_tensors_on_a_device():
    exchange()
    rank = hvd.rank()
    assert hvd.gather(torch.full((rank + 1,), rank), 1).tolist() == [0, 1, 1] * rank
    assert hvd.scatter(torch.arange(3), 0, [1, 2]).tolist() == [[0], [1, 2]][rank]
    assert hvd.reduce(own := torch.ones(2), 1, hvd.Sum).tolist() == [2, 2] * rank
    assert own.tolist() == [1, 1]


def input_of(rank):
    return torch.rand(3, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(rank)).requires_grad_()


# Each call, and from all ranks' inputs the outputs that are not empty.
CALLS = {
    "gather": (lambda x: hvd.gather(x, 1), lambda xs: {1: torch.cat(xs)}),
    "scatter": (lambda x: hvd.scatter(x, 1, [2, 0, 1]), lambda xs: {0: xs[1][:2], 2: xs[1][2:]}),
    "sum": (lambda x: hvd.reduce(x, 1, hvd.Sum), lambda xs: {1: sum(xs)}),
    "average": (lambda x: hvd.reduce(x, 1), lambda xs: {1: sum(xs) / 3}),
    "max": (lambda x: hvd.reduce(x, 1, hvd.Max), lambda xs: {1: torch.stack(xs).amax(0)}),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", CALLS)
def test_gradients_are_those_of_the_sum_of_all_losses(name):
    (call, reference), rank, twice = CALLS[name], hvd.rank(), name != "max"
    inputs, own = [input_of(r) for r in range(3)], input_of(rank)
    total = sum((r + 1) * output.pow(3).sum() for r, output in reference(inputs).items())
    expected = torch.autograd.grad(total, inputs, create_graph=twice, materialize_grads=True)
    (grad,) = torch.autograd.grad((rank + 1) * call(own).pow(3).sum(), own, create_graph=twice)
    torch.testing.assert_close(grad, expected[rank])
    if twice:
        second = torch.autograd.grad(sum(g.pow(2).sum() for g in expected), inputs, materialize_grads=True)
        torch.testing.assert_close(torch.autograd.grad(grad.pow(2).sum(), own)[0], second[rank])
