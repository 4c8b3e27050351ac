"""Keeps spread tensors from the parts of PyTorch that would read their memory directly."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from halay._auto.imports import when_imported
from halay._auto.ledger import ledger
from halay._auto.shard import _compat
from halay._auto.shard.tensor import Spread


def install() -> None:
    vars(torch)["compile"] = _never_compiling(torch.compile)
    _refuse(torch.jit, "trace", "trace_module")
    _compat.before_scripting(functools.partial(_refuse_if_spread, "torch.jit.script"))
    when_imported("torch.export", lambda module: _refuse(module, "export"))
    when_imported("torch.onnx", lambda module: _refuse(module, "export"))
    nn.RNNBase.flatten_parameters = _without_cudnn(nn.RNNBase.flatten_parameters)  # type: ignore[method-assign]
    nn.RNNBase.__call__ = _without_cudnn(nn.RNNBase.__call__)  # type: ignore[method-assign]


def _is_spread(module: object) -> bool:
    return isinstance(module, nn.Module) and any(isinstance(weight, Spread) for weight in module.parameters())


def _never_compiling(compile: Callable[..., Any]) -> Any:
    """What it returns keeps its usual form, which decides the names in a checkpoint."""

    @functools.wraps(compile)
    def prepare(*args: Any, **kwargs: Any) -> Any:
        ledger.remark("Not compiled: torch.compile has no effect with --shard.")
        torch.compiler.set_stance("force_eager")
        return compile(*args, **kwargs)

    return prepare


def _refuse(owner: ModuleType, *names: str) -> None:
    def refusing(function: Callable[..., Any], name: str) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            _refuse_if_spread(f"{owner.__name__}.{name}", *args, *kwargs.values())
            return function(*args, **kwargs)

        return call

    for name in names:
        setattr(owner, name, refusing(getattr(owner, name), name))


def _refuse_if_spread(call: str, *given: Any) -> None:
    if any(_is_spread(getattr(each, "__self__", each)) for each in given):
        raise RuntimeError(
            f"{call} needs the whole model, but --shard has spread it over the ranks. Save it with "
            "torch.save(model.state_dict(), path), and convert it in a script that runs without --shard."
        )


def _without_cudnn(method: Callable[..., Any]) -> Any:
    """It wants all weights of a recurrent module in one block of memory."""

    @functools.wraps(method)
    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not _is_spread(module):
            return method(module, *args, **kwargs)
        before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
        try:
            return method(module, *args, **kwargs)
        finally:
            torch.backends.cudnn.enabled = before

    return call
