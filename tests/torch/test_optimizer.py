"""DistributedOptimizer and its options: N ranks on a batch equal one process on the joined batch."""

import dataclasses
import functools

import pytest
import torch
from torch import nn, optim

import halay.torch as hvd
from tests.torch.training import assert_values, compare, descend, leaf, mlp, random

pytestmark = pytest.mark.ranks(2)
each_linear_op = pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["Average", "Sum"])


@pytest.mark.ranks(1, 2, 3)
def test_many_steps_with_one_reduction_each():
    for kind, options in ((optim.SGD, {"momentum": 0.9, "nesterov": True}), (optim.Adam, {}), (optim.AdamW, {})):
        for variant in ({}, {"foreach": True}, {"fused": True}):
            make = functools.partial(kind, lr=0.02, weight_decay=0.1, **options, **variant)
            assert compare(lambda run: run.train(steps=range(30)), make_optimizer=make) == 30 * (hvd.size() > 1)


@each_linear_op
@pytest.mark.parametrize("gradients", ["backward", "assigned", "copied"])
@pytest.mark.parametrize("kind", ["Adam", "LBFGS"])
def test_closures(kind, gradients, op):
    def script(run):
        optimizer, parameters = run.optimizer(), list(run.model.parameters())

        def closure(step):
            loss = run.loss(step)
            if gradients == "backward":
                optimizer.zero_grad()
                loss.backward()
                return loss
            for parameter, grad in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
                is_copied = gradients == "copied" and parameter.grad is not None
                parameter.grad = parameter.grad.copy_(grad) if is_copied else grad
            return loss

        for step in range(3):
            assert optimizer.step(closure=functools.partial(closure, step)) > 0

    options = {"max_iter": 4, "line_search_fn": "strong_wolfe"} if kind == "LBFGS" else {}
    compare(script, make_optimizer=functools.partial(getattr(optim, kind), **options), tolerance=1e-8, op=op)


@pytest.mark.ranks(2, 3)
@each_linear_op
def test_several_backward_calls_in_a_step(op):
    def script(run):
        optimizer = run.optimizer()
        for step in range(4):
            if step != 2:  # Gradients may also pile up across steps.
                run.model.zero_grad(set_to_none=step == 1)
            run.loss(step).backward()
            run.loss(step + 10, lambda x: run.model[0](x)[:, :2]).backward()
            run.loss(step + 20).backward()
            optimizer.step()

    assert compare(script, op=op) == 12


@each_linear_op
def test_accumulation_with_a_step_after_the_odd_batch(op):
    def script(run):
        optimizer = run.optimizer()
        for epoch in range(2):
            for batch in range(3):
                run.loss(3 * epoch + batch).backward()
                if batch:
                    optimizer.step()
                    run.model.zero_grad()

    assert compare(script, op=op, backward_passes_per_step=2) == 4


def test_the_number_of_passes_can_change():
    weight = leaf(0)
    optimizer = descend(weight)
    optimizer.set_backward_passes_per_step(2)
    assert optimizer.backward_passes_per_step == 2
    for expected in (hvd.rank(), 1):
        (weight * hvd.rank()).backward()
        assert_values(weight.grad, [expected])


@pytest.mark.parametrize(("op", "expected"), [(hvd.Min, [2, 6]), (hvd.Max, [4, 8]), (hvd.Product, [8, 48])])
def test_other_ops_reduce_the_whole_step_s_gradient(op, expected):
    weight = leaf(0, 0)
    optimizer = descend(weight, op=op)
    for _ in range(2):
        weight.backward(leaf(*[(1, 4), (2, 3)][hvd.rank()]))
    optimizer.step()
    assert_values(-weight, expected)


def test_predivide_and_groups_leave_the_result_alone():
    compare(gradient_predivide_factor=3.0)
    compare(groups=2)
    compare(lambda run: run.train(run.wrap(optim.Adam(run.model.parameters()), groups=[[run.model[0].bias]])))
    with pytest.warns(DeprecationWarning, match="num_groups"):
        compare(num_groups=2)


def test_predivide_comes_before_the_sum():
    weight = leaf(0)
    descend(weight, gradient_predivide_factor=4)
    weight.backward(leaf(1.2e308))
    assert_values(weight.grad, [1.2e308])


@dataclasses.dataclass
class FixedPoint:
    """Changes both dtype and shape, and is not hashable."""

    steps: int

    def compress(self, tensor):
        return (tensor * self.steps).round().int().flatten(), tensor.shape

    def decompress(self, tensor, shape):
        return (tensor / self.steps).view(shape)


@pytest.mark.parametrize("name", ["fp16", "bf16", "custom"])
def test_compression(name):
    compression = getattr(hvd.Compression, name, FixedPoint(8))
    used, used_once, unused = (nn.Parameter(torch.zeros(2, 3)) for _ in range(3))
    descend(used, used_once, unused, compression=compression, op=hvd.Sum)
    grads = [random(2, 3, seed=rank, dtype=torch.float32) for rank in range(2)]
    (used + used_once if hvd.rank() else used).backward(grads[hvd.rank()])
    (first, context), (second, _) = map(compression.compress, grads)
    assert_values(used.grad, compression.decompress(first + second, context).tolist())
    assert_values(used_once.grad, compression.decompress(second, context).tolist())
    assert not torch.allclose(used_once.grad, grads[1])
    assert unused.grad is None


@pytest.mark.parametrize("sparse_as_dense", [False, True])
@pytest.mark.parametrize(
    ("kinds", "expected"),
    [("ss", [0.5, 1, 0.5, 0]), ("sd", [0.5, 1, 0.5, 0]), ("s-", [0.5, 0.5, 0, 0])],
)
def test_sparse_gradients(kinds, expected, sparse_as_dense):
    weight, other = nn.Parameter(torch.zeros(4, 1)), leaf(0)
    optimizer = descend(weight, other, sparse_as_dense=sparse_as_dense)
    kind, rows = kinds[hvd.rank()], torch.tensor([0, 1]) + hvd.rank()
    (other if kind == "-" else nn.functional.embedding(rows, weight, sparse=kind == "s").sum() + other).backward()
    optimizer.step()
    assert weight.grad.is_sparse == ("d" not in kinds)
    assert_values(-weight.flatten(), expected)


@each_linear_op
@pytest.mark.parametrize("sparse_as_dense", [False, True])
def test_sparse_adam(sparse_as_dense, op):
    def script(run):
        optimizer = run.optimizer()
        for step in range(4):
            optimizer.zero_grad()
            for part in (step, step + 10):
                run.loss(part, lambda x: run.model(x[:, 0].abs().mul(4).long() % 9)).backward()
            optimizer.step()

    model = functools.partial(nn.Embedding, 9, 2, sparse=True, dtype=torch.float64)
    compare(script, model, lambda ps: optim.SparseAdam(list(ps), lr=0.1), sparse_as_dense=sparse_as_dense, op=op)


@pytest.mark.ranks(3)
def test_process_set():
    process_set = hvd.add_process_set([0, 2])
    if process_set.included():
        assert compare(process_set=process_set) == 5
    else:
        weight = leaf(0)
        optimizer = descend(weight, process_set=process_set)
        weight.backward()
        optimizer.step()
        assert_values(weight, [-1])
    # The optimizers above don't disturb the pairing of a later one.
    assert compare() == 5


@pytest.mark.ranks(1)
def test_bad_arguments():
    model = mlp()
    named = list(model.named_parameters())
    for options, message in [
        ({"named_parameters": model.parameters()}, "pairs"),
        ({"named_parameters": named + named[:1]}, "repeat: 0.weight"),
        ({"named_parameters": named[1:]}, r"lacks 1 .*param_groups\[0\]\[0\]"),
        ({"backward_passes_per_step": 0}, "1 or more"),
        ({"op": 9}, "op must be"),
        ({"op": hvd.Sum, "gradient_predivide_factor": 2}, "only with op=hvd.Average"),
        ({"gradient_predivide_factor": 0}, "above 0"),
        ({"groups": -1}, "non-negative"),
        ({"groups": [[named[0][1]], [named[0][1]]]}, "only once"),
        ({"process_set": [0]}, "must be a ProcessSet"),
        ({"compression": "fp16"}, "hvd.Compression.fp16"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            descend(*model.parameters(), **options)
    with pytest.raises(TypeError, match="Optimizer, got Sequential"):
        hvd.DistributedOptimizer(model)
    patched = optim.Adam(model.parameters())
    patched.step = lambda: None
    with pytest.raises(ValueError, match="replaced on the instance"):
        hvd.DistributedOptimizer(patched)
