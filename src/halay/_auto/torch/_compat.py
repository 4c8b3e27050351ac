"""Every use of PyTorch's private API in this package. tests/auto/torch/test_compat.py pins each."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from halay._importing import require

require("torch", "Distributing a plain script", oldest="2.8")

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef as StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils.data import DataLoader

Call = Callable[..., Any]

# Ends a recomputation that has all it needs. It is no failure.
StopRecomputation: type[Exception] = torch.utils.checkpoint._StopRecomputationError
# From a node's backward: whether it may run again.
keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
plain_call: Call = nn.Module._call_impl

_globals = vars(nn.modules.module)
_GLOBAL_HOOKS = [_globals[f"_global_{kind}_hooks"] for kind in ("forward_pre", "forward", "backward_pre", "backward")]
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}


class Mode(TorchDispatchMode):
    """Sees every op beneath autograd."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first op would import the compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.dispatch(func, args, kwargs or {})

    def dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Ops in here are not shown to any mode. A subclass still gets its own, since it may have no memory."""
    modes = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            _push_mode(mode)


def intercept_calls(call: Call) -> None:
    nn.Module._call_impl = call  # type: ignore[method-assign]


def called_module(frame: FrameType) -> nn.Module | None:
    """The module, if this frame is that of its `__call__`."""
    return frame.f_locals["self"] if frame.f_code.co_name == "_wrapped_call_impl" else None


def with_batch_sampler(loader: DataLoader[Any], batch_sampler: object) -> DataLoader[Any]:
    """A copy, which has none of the loader's persistent workers."""
    twin = copy.copy(loader)
    vars(twin).update(batch_sampler=batch_sampler, _iterator=None)
    return twin


def children(module: nn.Module) -> list[nn.Module]:
    return [child for child in module._modules.values() if child is not None]


def has_own_parameters(module: nn.Module) -> bool:
    return bool(module._parameters) and any(value is not None for value in module._parameters.values())


def hooks_of(module: nn.Module) -> list[Call]:
    kinds = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    return [hook for hooks in kinds if hooks for hook in hooks.values()]


def has_global_hooks() -> bool:
    return any(_GLOBAL_HOOKS)


def own_attributes(module: nn.Module) -> list[Any]:
    return [value for name, value in vars(module).items() if name not in _BOOKKEEPING]


def is_compiled(module: nn.Module) -> bool:
    return getattr(module, "_compiled_call_impl", None) is not None or "_orig_mod" in module._modules


def is_being_transformed() -> bool:
    """Under tracing, export, forward-mode differentiation or `torch.func`, tensors are stand-ins that cannot travel."""
    return (
        torch._C._get_tracing_state() is not None
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )


def is_ordinary(tensor: Tensor) -> bool:
    """Dense, with values of its own in memory."""
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized or nn.parameter.is_lazy(tensor)
    return tensor.layout is torch.strided and not is_special and not torch._C._dispatch_keys(tensor).has(_PYTHON)


_PYTHON = torch._C.DispatchKey.Python


def node_number(node: Any) -> int:
    """Rises in the order of creation. That of a leaf's node is higher than any other."""
    return int(node._sequence_nr())


def leaf_of(node: Any) -> Tensor | None:
    """The tensor to whose `.grad` this node adds, if it is of that kind."""
    return node.variable if type(node) is _ACCUMULATES else None


_ACCUMULATES = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def gradient_hooks(leaf: Tensor) -> dict[Any, Call]:
    """The dictionary itself, whose order is that of the calls. Without hooks it is a new one."""
    return leaf._backward_hooks or {}


def has_gradient_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def op_name(op: Any) -> str:
    return str(op._schema.name.rpartition("::")[2])


def arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[str, Any, bool]]:
    """The name and value of each that was given, and whether the op writes to it."""
    for index, formal in enumerate(op._schema.arguments):
        if index < len(args) or formal.name in kwargs:
            value = args[index] if index < len(args) else kwargs[formal.name]
            yield formal.name, value, bool(formal.alias_info and formal.alias_info.is_write)
