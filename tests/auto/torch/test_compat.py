"""Pins the private API of PyTorch that splitting by rows relies on."""

import subprocess
import sys
import traceback

import torch
from torch import nn
from torch.utils.data import DataLoader

from halay._auto.torch import _compat


class Ops(_compat.Mode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def dispatch(self, op, args, kwargs):
        written = [name for name, _, is_written in _compat.arguments(op, args, kwargs) if is_written]
        self.seen.append((_compat.op_name(op), written))
        return op(*args, **kwargs)


def test_a_mode_sees_ops_and_what_they_write_unless_they_are_unobserved():
    x = torch.ones(2)
    with Ops() as ops:
        x.add_(x)
        with _compat.unobserved():
            x.sin()
        torch.neg(x, out=x)
    assert ops.seen == [("add_", ["self"]), ("neg", ["out"])]


def test_a_mode_does_not_import_the_compiler():
    code = f"import sys, torch; from {__name__} import Ops\nwith Ops(): torch.ones(1)\n"
    code += "print('torch._dynamo' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_every_call_of_a_module_can_be_intercepted():
    _compat.intercept_calls(lambda module, x: _compat.plain_call(module, x) + 1)
    try:
        assert nn.Sequential(nn.Identity())(0) == 2
    finally:
        _compat.intercept_calls(_compat.plain_call)


def test_the_stack_tells_which_modules_are_being_called():
    class Looking(nn.Module):
        def forward(self, _):
            return [_compat.called_module(frame) for frame, _ in traceback.walk_stack(sys._getframe())]

    model = nn.Sequential(Looking())
    assert [module for module in model(None) if module is not None] == [model[0], model]


def test_a_loaders_twin_starts_workers_of_its_own():
    loader = DataLoader(range(4), 4, num_workers=1, persistent_workers=True)
    assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3]]
    assert [batch.tolist() for batch in _compat.with_batch_sampler(loader, [[3], [1]])] == [[3], [1]]
    assert len(loader) == 1


def test_a_modules_parts_and_hooks_are_found():
    layer = nn.Linear(1, 1)
    model = nn.Sequential(layer)
    assert (_compat.children(model), _compat.own_attributes(model)) == ([layer], [True])
    assert (_compat.has_own_parameters(model), _compat.has_own_parameters(layer)) == (False, True)
    for kind in ("forward_pre", "forward", "full_backward_pre", "full_backward"):
        with getattr(layer, f"register_{kind}_hook")(print):
            assert _compat.hooks_of(layer) == [print]
        with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
            assert _compat.has_global_hooks()
    assert not _compat.has_global_hooks()


def test_nodes_have_rising_numbers_and_know_whether_they_are_kept():
    x, kept = torch.ones(1, requires_grad=True), []
    before = x * 2
    since = _compat.next_node_number()
    after = before * 2
    assert _compat.node_number(before.grad_fn) < since <= _compat.node_number(after.grad_fn)
    assert _compat.leaf_of(before.grad_fn) is None and _compat.leaf_of(before.grad_fn.next_functions[0][0]) is x
    assert not _compat.has_gradient_hooks(x)
    x.register_hook(lambda _: kept.append(_compat.keeps_graph()))
    assert _compat.has_gradient_hooks(x) and len(_compat.gradient_hooks(x)) == 1
    after.backward(retain_graph=True)
    after.backward()
    assert kept == [True, False]


def test_transforms_and_stand_ins_are_told_from_plain_tensors():
    seen = []
    torch.func.vmap(lambda x: seen.append(_compat.is_being_transformed()) or x)(torch.ones(2))
    assert seen == [True] and not _compat.is_being_transformed()
    tensors = [torch.ones(1), torch.ones(1).to_sparse(), torch.ones(1, device="meta"), nn.LazyLinear(1).weight]
    assert list(map(_compat.is_ordinary, tensors)) == [True, False, False, False]
