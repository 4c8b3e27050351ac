"""Pins PyTorch's private API, as the sharding uses it."""

import io

import pytest
import torch
from torch import nn

from halay._auto.shard import _compat

aten = torch.ops.aten


class Hollow(torch.Tensor):
    __torch_function__ = _compat.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        raise LookupError(str(operation))


def test_traits_and_decomposition():
    assert _compat.traits(aten.add_.Tensor) == ("add_", ("self", "other", "alpha"), ("self",), False)
    assert _compat.traits(aten.linear.default).is_composite
    assert _compat.decompose(aten.linear.default, torch.ones(1, 2), torch.ones(3, 2)).tolist() == [[2, 2, 2]]
    assert isinstance(aten.add.Tensor, _compat.Operation)


def test_a_wrapper_has_a_layout_and_sees_operations():
    hollow = _compat.wrapper(Hollow, torch.empty(4, 5, device="meta")[1:].t(), torch.empty(0, dtype=torch.half))
    assert (hollow.shape, hollow.stride(), hollow.storage_offset(), hollow.dtype) == ((5, 3), (1, 5), 5, torch.half)
    with pytest.raises(LookupError, match="aten.neg"):
        hollow.neg()
    _compat.apply_to_wrapper(aten.t_.default, hollow)
    assert hollow.shape == (3, 5)
    assert not isinstance(hollow, nn.Parameter)
    setattr(hollow, _compat.PARAMETER_MARK, True)
    assert isinstance(hollow, nn.Parameter)


def test_the_stages_of_a_backward_pass(monkeypatch):
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", torch.autograd._engine_run_backward)
    seen, leaf = [], torch.ones((), requires_grad=True)

    def look(*_):
        seen.append((_compat.is_in_backward(), _compat.is_in_backward_formula()))

    _compat.around_backward(lambda engine, roots, *args, **kwargs: look() or engine(roots, *args, **kwargs))
    leaf.register_hook(look)
    result = leaf.exp()
    result.grad_fn.register_hook(look)
    result.backward()
    assert seen == [(False, False), (True, True), (True, False)]
    torch.autograd.grad(leaf.exp(), leaf)
    assert seen[3] == (False, False)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_modules(monkeypatch):
    monkeypatch.setattr(nn.Module, "_apply", nn.Module._apply)
    monkeypatch.setattr(torch.jit._recursive, "create_script_module", torch.jit._recursive.create_script_module)
    seen, model = [], nn.Sequential(nn.Linear(1, 1, bias=False))
    _compat.after_conversion(seen.append)
    _compat.before_scripting(seen.append)
    torch.jit.script(model.double())
    assert seen == [model[0], model, model]
    assert list(map(id, _compat.own_parameters(model[0]))) == [id(model[0].weight)]
    assert _compat.is_state_dict(model.state_dict()) and not _compat.is_state_dict(dict(model.state_dict()))


def test_sharing_of_memory():
    values = torch.ones(3)
    parameter = nn.Parameter(values)
    assert _compat.shares_memory(parameter)
    assert _compat.storage_key(values.untyped_storage()) == _compat.storage_key(parameter.untyped_storage())
    del values
    assert not _compat.shares_memory(parameter)
    assert _compat.own_data.__get__(parameter).data_ptr() == parameter.data_ptr()


def test_a_hollow_storage_is_not_read_until_its_record_is_written(monkeypatch):
    monkeypatch.setattr(torch.serialization, "_save", torch.serialization._save)
    values, hollow = torch.arange(6.0), _compat.hollow_storage(8, 24)

    class Recipe(tuple):
        def __reduce_ex__(self, protocol):
            return tuple(self)

    class Filling:
        def __init__(self, archive):
            self.archive = archive

        def write_record(self, name, data, size):
            self.archive.write_record(name, values.untyped_storage() if data is hollow else data, size)

    _compat.around_archive(lambda write, value, archive, *args: write(value, Filling(archive), *args))
    data = Recipe(_compat.tensor_recipe(hollow, values[2:].view(2, 2).t(), 2, False))
    torch.save(
        [Recipe(_compat.parameter_recipe(data, True, state)) for state in ({}, {"tag": 1})], file := io.BytesIO()
    )
    bare, tagged = torch.load(io.BytesIO(file.getvalue()))
    assert type(bare) is nn.Parameter and bare.tolist() == [[2, 4], [3, 5]] and tagged.tag == 1
