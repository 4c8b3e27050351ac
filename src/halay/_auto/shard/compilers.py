"""Keeps spread tensors from the parts of PyTorch that would read their memory directly."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from halay._auto.imports import when_imported
from halay._auto.ledger import ledger
from halay._auto.patching import wrap
from halay._auto.shard import _compat
from halay._auto.shard.tensor import Spread


def install() -> None:
    wrap((torch, "compile"), _never_compile)
    _refuse(torch.jit, "trace", "trace_module")
    _compat.before_scripting(functools.partial(_refuse_if_spread, "torch.jit.script"))
    when_imported("torch.export", lambda module: _refuse(module, "export"))
    when_imported("torch.onnx", lambda module: _refuse(module, "export"))
    for name in ("flatten_parameters", "__call__"):
        wrap((nn.RNNBase, name), _without_cudnn)


def _is_spread(module: object) -> bool:
    return isinstance(module, nn.Module) and any(isinstance(weight, Spread) for weight in module.parameters())


def _never_compile(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What it returns keeps its usual form, which decides the names in a checkpoint."""
    ledger.remark("Not compiled: torch.compile has no effect with --shard.")
    torch.compiler.set_stance("force_eager")
    return original(*args, **kwargs)


def _refuse(owner: ModuleType, *names: str) -> None:
    def call(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        _refuse_if_spread(f"{owner.__name__}.{name}", *args, *kwargs.values())
        return original(*args, **kwargs)

    for name in names:
        wrap((owner, name), functools.partial(call, name))


def _refuse_if_spread(call: str, *given: Any) -> None:
    if any(_is_spread(getattr(each, "__self__", each)) for each in given):
        raise RuntimeError(
            f"{call} needs the whole model, but --shard has spread it over the ranks. Save it with "
            "torch.save(model.state_dict(), path), and convert it in a script that runs without --shard."
        )


def _without_cudnn(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """It wants all weights of a recurrent module in one block of memory."""
    if not _is_spread(module):
        return original(module, *args, **kwargs)
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        return original(module, *args, **kwargs)
    finally:
        torch.backends.cudnn.enabled = before
