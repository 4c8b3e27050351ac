"""Pins each private API of torch that the binding relies on."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from halay.torch import _compat
from tests.torch.training import leaf


def test_batch_norm_is_the_base_of_torch_s_layers():
    assert nn.BatchNorm2d.__bases__ == (_compat.BatchNorm,)
    with pytest.raises(NotImplementedError):  # forward() asks _check_input_dim.
        _compat.BatchNorm(1)(torch.ones(2, 1))


def test_current_backward_tells_calls_apart():
    a, b, seen = leaf(0), leaf(0), []
    for parameter in (a, b):
        parameter.register_hook(lambda _: seen.append(_compat.current_backward()))
    (a + b).backward()
    a.backward()
    assert -1 == _compat.current_backward() < seen[0] == seen[1] < seen[2]


def test_current_backward_still_holds_after_backward():
    weight, seen = leaf(0), []

    def note():
        seen.append(_compat.current_backward())

    weight.register_hook(lambda _: note() or _compat.after_backward(note))
    weight.backward()
    assert seen[0] == seen[1]


def test_accumulation_raises_the_version_and_copy_all_copies():
    weight = leaf(0)
    weight.backward()
    before = _compat.version_of(weight.grad)
    weight.backward()
    assert _compat.version_of(weight.grad) > before
    targets = [weight.grad, torch.zeros(2, 2).t()]
    _compat.copy_all(targets, [torch.ones(1), torch.arange(4.0).view(2, 2)])
    assert [target.tolist() for target in targets] == [[1], [[0, 1], [2, 3]]]


def test_after_backward_runs_once_every_gradient_is_there():
    a, b, seen = leaf(0), leaf(0), []
    total = a + 2 * b
    total.register_hook(lambda _: _compat.after_backward(lambda: seen.append((a.grad.item(), b.grad.item()))))
    total.backward()
    assert seen == [(1, 2)]


def test_current_node_tells_a_nested_backward():
    weight, seen = leaf(0), []
    weight.register_hook(lambda _: _compat.after_backward(lambda: seen.append(_compat.current_node())))
    weight.backward()
    output = checkpoint(weight.mul, leaf(1), use_reentrant=True)
    output.backward()
    assert seen == [None, output.grad_fn]


def test_a_gradient_hook_can_still_hook_the_node_that_accumulates():
    weight, seen = leaf(0), []

    def hook(_):
        _compat.current_node().register_prehook(lambda _: seen.append(weight.grad))

    weight.register_hook(hook)
    torch.autograd.grad(weight * 2, weight)
    assert seen == []
    (weight * 2).backward()
    assert seen == [None]


@pytest.mark.parametrize("is_lazy", [False, True])
def test_hookable(is_lazy):
    parameter, seen = nn.UninitializedParameter(False) if is_lazy else leaf(0).requires_grad_(False), []
    with _compat.hookable(parameter):
        parameter.register_post_accumulate_grad_hook(lambda reached: seen.append(reached.grad.item()))
    assert not parameter.requires_grad
    if is_lazy:
        parameter.materialize((1,))
    parameter.requires_grad_().backward()
    assert seen == [1]


def test_keep_alive_lasts_as_long_as_the_parameter_and_is_not_copied():
    parameter, holder = leaf(0), nn.Identity()
    holder.cycle = [parameter]
    _compat.keep_alive(parameter, holder)
    reference = weakref.ref(holder)
    del holder
    twin = copy.deepcopy(parameter)
    gc.collect()
    assert reference() is not None
    assert b"Identity" not in pickle.dumps(parameter)
    del parameter
    gc.collect()
    assert reference() is None
    assert twin.item() == 0


def test_is_symbolic_zero():
    x = leaf(1)
    (grad,) = torch.autograd.grad(x.sgn(), x)
    assert _compat.is_symbolic_zero(grad)
    assert not _compat.is_symbolic_zero(torch.zeros(1))


def test_sparse_parts_are_not_coalesced():
    indices, values = _compat.sparse_parts(torch.sparse_coo_tensor([[1, 0, 1]], [3, 4, 5], check_invariants=True))
    assert (indices.tolist(), values.tolist()) == ([[1, 0, 1]], [3, 4, 5])


@pytest.mark.parametrize("is_marked", [False, True])
def test_torch_adds_step_hooks_to_an_unmarked_step_only(is_marked):
    def step(self):
        pass

    optimizer = type("Custom", (optim.SGD,), {"step": _compat.mark_as_hooked(step) if is_marked else step})([leaf(0)])
    assert (type(optimizer).step is step) == is_marked


@pytest.mark.filterwarnings("error")
def test_a_reattached_scheduler_watches_the_new_class_s_step():
    optimizer = optim.SGD([leaf(0)])
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.__class__ = type("Custom", (optim.SGD,), {"step": lambda self: "new"})
    _compat.reattach_scheduler(optimizer)
    assert optimizer.step() == "new"
    scheduler.step()


def test_runs_eagerly_hides_a_function_and_its_callees_from_the_compiler():
    seen = []

    def callee(x):
        seen.append(torch.compiler.is_compiling())
        return x + 1

    @_compat.runs_eagerly
    def hidden(x):
        return callee(x * 2)

    result = torch.compile(lambda x: hidden(callee(x)), backend="eager")(torch.ones(1))
    assert (result.item(), seen) == (5, [True, False])


def test_a_scaler_can_forget_an_unfinished_step():
    weight = leaf(1.0)
    optimizer, scaler = optim.SGD([weight], lr=1), torch.amp.GradScaler("cpu")
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(optimizer)
    _compat.forget_unscaling(scaler)
    scaler.unscale_(optimizer)


def test_a_state_dict_carries_the_versions_of_its_layers():
    layer = nn.BatchNorm1d(1)
    contents = layer.state_dict()
    del contents["num_batches_tracked"]
    with pytest.raises(RuntimeError, match="Missing key"):
        layer.load_state_dict(contents)
    _compat.layer_versions(contents).update({"": {"version": 1}})
    layer.load_state_dict(contents)


def test_a_subclass_can_be_passed_over():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *arguments):
            raise PermissionError

    tensor = torch.ones(1)
    tensor.__class__ = Refusing
    with pytest.raises(PermissionError):
        tensor.sum()
    with _compat.as_plain_tensors():
        assert type(tensor + 1) is torch.Tensor


def test_a_scaler_leaves_unscaling_and_overflows_to_an_optimizer_that_takes_them_over():
    weight, seen = nn.Parameter(torch.ones(1)), []
    optimizer, scaler = optim.SGD([weight], lr=1), torch.amp.GradScaler("cpu", init_scale=4)
    optimizer.register_step_pre_hook(lambda *_: seen.append((optimizer.grad_scale.item(), optimizer.found_inf.item())))
    optimizer.param_groups[0]["fused"] = True
    for is_wanted in (True, False):
        _compat.take_over_unscaling(optimizer, is_wanted)
        scaler.scale(weight * torch.inf).backward()
        scaler.step(optimizer)
        scaler.update()
    assert seen == [(4, 1)]


def test_step_hooks_can_be_moved_outwards():
    optimizer, seen = optim.SGD([leaf(0)], lr=1), []
    optimizer.register_step_pre_hook(lambda *_: seen.append("hook"))
    _compat.without_step_hooks(optim.SGD.step)(optimizer)
    _compat.with_step_hooks(lambda _: seen.append("step"))(optimizer)
    assert seen == ["hook", "step"]


def test_a_tcp_store_is_found_beneath_its_prefixes():
    stores = torch.distributed.TCPStore("127.0.0.1", 0, 1, True), torch.distributed.HashStore()
    assert [_compat.is_served_over_tcp(torch.distributed.PrefixStore("a", store)) for store in stores] == [True, False]


@pytest.mark.parametrize("mark", [_compat.mark_changed, _compat._mark_each_changed], ids=["chosen", "older"])
def test_a_change_is_marked_except_on_an_inference_tensor(mark):
    with torch.inference_mode():
        without_version = torch.ones(1)
    tensor = torch.ones(1)
    mark((without_version, tensor))
    assert _compat.version_of(tensor) == 1
