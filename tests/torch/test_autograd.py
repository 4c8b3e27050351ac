"""Gradients of the collectives, against one process that holds every rank's input."""

import pytest
import torch

import halay.torch as hvd
from tests.torch.training import assert_values, random

pytestmark = pytest.mark.ranks(2)

REDUCE = {
    hvd.Sum: torch.sum,
    hvd.Average: torch.mean,
    hvd.Min: torch.amin,
    hvd.Max: torch.amax,
    hvd.Product: torch.prod,
}
SCALES = {"prescale_factor": -0.5, "postscale_factor": 3.0}


def check(collective, reference, scale, inputs, me, order=1, second_scale=None):
    """`reference` maps all inputs to all outputs. The gradient is `scale` times that of all the losses' sum."""

    def loss(output, rank):
        return (output.pow(3) * random(*output.shape, seed=10 + rank)).real.sum()

    mine = inputs[me].clone().requires_grad_()
    everyone = [x.clone().requires_grad_() for x in inputs]
    output, outputs = collective(mine), reference(everyone)
    torch.testing.assert_close(output, outputs[me])
    total = sum(loss(theirs, rank) for rank, theirs in enumerate(outputs)) * scale
    (grad,) = torch.autograd.grad(loss(output, me), mine, create_graph=order > 1)
    grads = torch.autograd.grad(total, everyone, create_graph=order > 1, materialize_grads=True)
    torch.testing.assert_close(grad, grads[me])
    if order > 1:
        (second,) = torch.autograd.grad(grad.square().sum(), mine)
        seconds = torch.autograd.grad(sum(g.square().sum() for g in grads), everyone, materialize_grads=True)
        torch.testing.assert_close(second, seconds[me] * (second_scale or scale))


def check_all(process_set):
    size, me, where = process_set.size(), process_set.rank(), {"process_set": process_set}
    even = [random(5, 2, seed=rank) for rank in range(size)]
    ragged = [random(2 * rank, 2, seed=rank) for rank in range(size)]
    for op, reduce in REDUCE.items():

        def combined(inputs, reduce=reduce):
            return reduce(torch.stack(inputs) * -0.5, 0) * 3

        options, order = {"op": op, **SCALES, **where}, 2 if op in (hvd.Sum, hvd.Average) else 1
        check(lambda x, o=options: hvd.allreduce(x, **o), lambda xs: [combined(xs)] * size, 1, even, me, order)
        scatter = lambda x, o=options: hvd.reducescatter(x, **o)  # noqa: E731
        # Its backward is an allgather, whose scale cancels its own in a second derivative.
        check(scatter, lambda xs: combined(xs).tensor_split(size), size, even, me, order, second_scale=1)
    check(lambda x: hvd.allgather(x, **where), lambda xs: [torch.cat(xs)] * size, 1 / size, ragged, me, 2)
    root = process_set.ranks[-1]
    check(lambda x: hvd.broadcast(x, root, **where), lambda xs: [xs[-1]] * size, 1 / size, even, me, 2)
    splits = [[(sender + 2 * receiver) % 3 for receiver in range(size)] for sender in range(size)]
    check(
        lambda x: hvd.alltoall(x, splits[me], **where)[0],
        lambda xs: [torch.cat(parts) for parts in zip(*map(torch.split, xs, splits), strict=True)],
        *(1, [random(sum(row), 2, seed=rank) for rank, row in enumerate(splits)], me, 2),
    )


@pytest.mark.ranks(1, 2, 3)
def test_first_and_second_derivatives():
    check_all(hvd.global_process_set)


@pytest.mark.ranks(3)
def test_in_a_process_set():
    process_set = hvd.add_process_set([0, 2])
    if process_set.included():
        check_all(process_set)
    hvd.barrier()


def test_complex():
    inputs = [random(3, seed=rank, dtype=torch.complex128) for rank in range(2)]
    check(lambda x: hvd.allreduce(x, op=hvd.Sum).conj(), lambda xs: [sum(xs).conj()] * 2, 1, inputs, hvd.rank())
    check(lambda x: hvd.allreduce(x, op=hvd.Product), lambda xs: [xs[0] * xs[1]] * 2, 1, inputs, hvd.rank())


def test_ties_and_zeros():
    inputs = [torch.tensor(row, dtype=torch.float64) for row in ([2, 0, 0, 1], [2, 0, 3, 0])]
    for op, reduce in REDUCE.items():
        check(
            lambda x, op=op: hvd.allreduce(x, op=op) + 1,
            lambda xs, reduce=reduce: [reduce(torch.stack(xs), 0) + 1] * 2,
            *(1, inputs, hvd.rank()),
        )


def test_a_nonlinear_op_refuses_a_second_derivative():
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(hvd.allreduce(x, op=hvd.Max).sum(), x, create_graph=True)


@pytest.mark.parametrize(
    ("name", "gradient"), [("grouped_allreduce", 1.5), ("grouped_allgather", 1.5), ("grouped_reducescatter", [1, 2])]
)
def test_groups_of_mixed_dtypes(name, gradient):
    dtypes = [torch.float32, torch.int64, torch.bfloat16, torch.float64]
    inputs = [torch.ones(2, dtype=dtype, requires_grad=dtype.is_floating_point) for dtype in dtypes]
    outputs = getattr(hvd, name)(inputs)
    assert [output.dtype for output in outputs] == dtypes
    assert not outputs[1].requires_grad
    ((outputs[0].sum() + 2 * outputs[2].sum()) * (hvd.rank() + 1)).backward()
    for index, factor in ((0, 1), (2, 2), (3, 0)):
        assert_values(inputs[index].grad, (torch.ones(2) * torch.tensor(gradient) * factor).tolist())


def test_ranks_may_want_the_gradients_of_different_members_of_a_group():
    inputs = [torch.ones(2, requires_grad=index == hvd.rank()) for index in range(2)]
    first, second = hvd.grouped_allreduce(inputs, op=hvd.Sum)
    (first + 3 * second).sum().backward()
    assert_values(inputs[hvd.rank()].grad, [[2, 2], [6, 6]][hvd.rank()])


@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_compression_rounds_the_value_and_the_gradient(name, dtype):
    x, weights = random(4).requires_grad_(), random(4, seed=1)
    output = hvd.allreduce(x, compression=getattr(hvd.Compression, name))
    output.backward(weights)
    assert_values(output, x.to(dtype).tolist())
    assert_values(x.grad, weights.to(dtype).tolist())
    assert hvd.allreduce(torch.tensor(2**40 + 1), compression=getattr(hvd.Compression, name)).item() == 2**40 + 1


def test_a_gradient_that_torch_knows_to_be_zero():
    x = torch.ones(2, requires_grad=True)
    output = hvd.allreduce(x, op=hvd.Sum)
    (output.sgn() if hvd.rank() else output).sum().backward()
    assert_values(x.grad, [1, 1])


def test_nothing_is_recorded_without_grad_mode():
    with torch.no_grad():
        assert not hvd.allreduce(torch.ones(2, requires_grad=True)).requires_grad


def test_buffers_and_weights_may_be_made_equal_between_forward_and_backward():
    """As in Horovod. If these calls counted as changes to what autograd has saved, backward() would raise."""

    def gradient(is_distributed):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))
        loss = model(torch.randn(8, 3) + hvd.rank()).square().sum()
        for _ in range(2 if is_distributed else 0):  # The second takes the shortcut.
            hvd.allreduce_(model[1].running_mean)
            hvd.broadcast_parameters(model.named_parameters(), 0)
        loss.backward()
        return model[0].weight.grad

    assert torch.equal(gradient(True), gradient(False))
