"""What this package needs of PyTorch's private API. tests/auto/shard/test_compat.py pins it."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from halay._auto.patching import wrap
from halay._auto.torch._compat import leaf_of
from halay.torch._compat import current_backward, current_node

_Wrapper = TypeVar("_Wrapper", bound=Tensor)
Operation = torch._ops.OpOverload
no_torch_function: Any = torch._C._disabled_torch_function_impl
own_data: Any = torch._C.TensorBase.data
# `isinstance(tensor, Parameter)` is true of a subclass that has this attribute.
PARAMETER_MARK = "_is_param"


class Traits(NamedTuple):
    name: str
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    is_composite: bool


@functools.cache
def traits(operation: Operation) -> Traits:
    schema = operation._schema
    return Traits(
        schema.name.removeprefix("aten::"),
        tuple(argument.name for argument in schema.arguments),
        tuple(argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write),
        torch._C._dispatch_has_kernel(operation.name())
        and operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd),
    )


def decompose(operation: Operation, *args: Any, **kwargs: Any) -> Any:
    """By the kernel in C++, as autograd would have. `operation.decompose` prefers others that are meant for tracing."""
    return operation._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def wrapper(cls: type[_Wrapper], layout: Tensor, like: Tensor) -> _Wrapper:
    """A tensor without memory, with the shape and strides of `layout`, and the dtype and device of `like`."""
    return Tensor._make_wrapper_subclass(
        cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=like.dtype, device=like.device
    )


def apply_to_wrapper(operation: Operation, *args: Any, **kwargs: Any) -> Any:
    """For an operation that changes only a shape and strides."""
    with torch._C._DisableTorchDispatch():
        return operation(*args, **kwargs)


def is_in_backward() -> bool:
    return current_backward() != -1


def is_in_backward_formula() -> bool:
    """As opposed to the adding of a finished gradient to `.grad`, and the script's hooks around that."""
    return is_in_backward() and leaf_of(current_node()) is None


def around_backward(run: Callable[..., Any]) -> None:
    """`backward()` and `autograd.grad()` then call `run(engine, roots, ...)` in place of `engine(roots, ...)`."""
    wrap((torch.autograd, "_engine_run_backward"), run)


def own_parameters(module: torch.nn.Module) -> Iterator[torch.nn.Parameter]:
    return (parameter for parameter in module._parameters.values() if parameter is not None)


def after_conversion(callback: Callable[[torch.nn.Module], None]) -> None:
    """`to()`, `to_empty()` and the like then call it for each module, children first."""

    def convert_and_call(convert: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        result = convert(module, *args, **kwargs)
        callback(module)
        return result

    wrap((torch.nn.Module, "_apply"), convert_and_call)


def before_scripting(callback: Callable[[torch.nn.Module], None]) -> None:
    """`torch.jit.script` itself cannot be wrapped, since it looks for names in its caller's frame."""

    def call_and_create(create: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        callback(module)
        return create(module, *args, **kwargs)

    wrap((torch.jit._recursive, "create_script_module"), call_and_create)


def shares_memory(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()  # This object counts too.
    return torch._C._storage_Use_Count(storage._cdata) > 2


def is_state_dict(value: object) -> bool:
    return isinstance(value, collections.OrderedDict) and hasattr(value, "_metadata")


def storage_key(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def hollow_storage(address: int, nbytes: int) -> torch.UntypedStorage:
    """It claims that many bytes at `address`, and must never be read."""
    construct: Any = torch._C._construct_storage_from_data_pointer
    return construct(address, torch.device("cpu"), nbytes)  # type: ignore[no-any-return]


def tensor_recipe(storage: torch.UntypedStorage, like: Tensor, offset: int, requires_grad: bool) -> tuple[Any, ...]:
    """What `__reduce_ex__` gives for a plain tensor. Its checkpoint names the device of `like`."""
    typed: Any = torch.storage.TypedStorage(wrap_storage=storage, dtype=like.dtype, _internal=True)
    typed._fake_device = like.device
    arguments: Any = (typed, offset, tuple(like.shape), like.stride(), requires_grad, collections.OrderedDict())
    return torch._utils._rebuild_tensor_v2, arguments


def parameter_recipe(data: Tensor, requires_grad: bool, state: dict[str, Any]) -> tuple[Any, ...]:
    arguments: Any = (data, requires_grad, collections.OrderedDict())
    if state:
        return torch._utils._rebuild_parameter_with_state, (*arguments, state)
    return torch._utils._rebuild_parameter, arguments


def around_archive(run: Callable[..., Any]) -> None:
    """`torch.save` then calls `run(write, value, archive, ...)` in place of `write(value, archive, ...)`."""
    wrap((torch.serialization, "_save"), run)
