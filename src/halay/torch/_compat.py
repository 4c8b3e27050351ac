"""Every use of PyTorch's private API. tests/torch/test_compat.py pins each."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, TypeVar

from halay._importing import require

require("torch", "halay.torch")

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])

_TAKEN_OVER = "by Halay"

BatchNorm = torch.nn.modules.batchnorm._BatchNorm

# Tells one call of backward() from another. A later call has a higher number, and outside any it is -1.
current_backward: Callable[[], int] = torch._C._current_graph_task_id

# As torch.jit.is_tracing, in a third of the time.
is_tracing: Callable[[], bool] = torch._C._is_tracing

# Inside it, torch's functions don't ask a subclass's `__torch_function__`.
as_plain_tensors: Callable[[], contextlib.AbstractContextManager[object]] = torch._C.DisableTorchFunctionSubclass


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook: run `callback` when the current backward() has computed every gradient."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def current_node() -> Any:
    """The node that autograd is running. In an `after_backward` callback, None unless backward() is nested."""
    return torch._C._current_autograd_node()


def is_outermost_backward(frame: FrameType | None) -> bool:
    """Whether what `frame` calls is called by a C++ hook or node, in a backward() that is inside no other."""
    is_entry = []
    while frame is not None:
        is_entry.append(frame.f_code.co_name == "_engine_run_backward")
        if not is_entry[0]:
            return False
        frame = frame.f_back
    return sum(is_entry) == 1 and current_node() is not None


def may_chain_collectives(frame: FrameType | None) -> bool:
    """Whether `frame` belongs to a communication hook of DDP's, other than those known to make one call a bucket."""
    is_unknown = False
    while frame is not None and frame.f_code.co_name not in ("_engine_run_backward", "_match_all_reduce_for_bwd_pass"):
        is_unknown |= frame.f_globals.get("__name__") != "torch.distributed.algorithms.ddp_comm_hooks.default_hooks"
        frame = frame.f_back
    return is_unknown and (frame is not None or current_backward() != -1)  # A device's backward() has its own thread.


@contextlib.contextmanager
def hookable(parameter: torch.Tensor) -> Iterator[None]:
    """Lets a frozen or lazy parameter take gradient hooks, which work once it is thawed or has a shape."""
    with torch._C.DisableTorchFunctionSubclass():
        was_trainable = parameter.requires_grad
        parameter.requires_grad = True
        try:
            yield
        finally:
            parameter.requires_grad = was_trainable


def keep_alive(parameter: torch.Tensor, value: object) -> None:
    """Make a `hookable` parameter hold `value`, where the collector sees it and copies and pickles don't.

    A post-accumulate hook won't do: a cycle through one is never collected.
    """
    parameter.register_hook(id).remove()  # Only to create the dictionary.
    vars(parameter._backward_hooks)["halay"] = value


def is_symbolic_zero(tensor: torch.Tensor) -> bool:
    """Autograd gives a gradient that it knows to be zero no memory."""
    return tensor._is_zerotensor()


def version_of(tensor: torch.Tensor) -> int:
    """Rises with every change in place, except one made through `.data`."""
    return tensor._version


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """On a GPU this takes a few kernels, and not one for each tensor."""
    if targets:
        torch._foreach_copy_(targets, sources)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a COO tensor, without the sort that the public methods demand."""
    return tensor._indices(), tensor._values()


def mark_as_hooked(step: _Function) -> _Function:
    """The wrapped optimizer's own step() runs the step hooks. This keeps torch from adding them again."""
    step.hooked = True  # type: ignore[attr-defined]
    return step


def reattach_scheduler(optimizer: torch.optim.Optimizer) -> None:
    """A scheduler watches step() through a wrapper that is bound to the class the optimizer had then."""
    watcher = vars(optimizer).get("step")
    if watcher is None:
        return
    counts_steps = hasattr(watcher, "_with_counter")  # An older torch's does.
    if not (counts_steps or hasattr(watcher, "_wrapped_by_lr_sched")):
        raise ValueError(
            "This optimizer's step() has been replaced on the instance, so gradients would not be reduced. "
            "Call DistributedOptimizer first, and patch its result."
        )

    def step(*arguments: Any, **keywords: Any) -> Any:
        vars(optimizer)["_opt_called"] = True
        if counts_steps:
            vars(optimizer)["_step_count"] += 1
        return type(optimizer).step(optimizer, *arguments, **keywords)

    vars(step).update(vars(watcher))
    vars(optimizer)["step"] = step


def take_over_unscaling(optimizer: torch.optim.Optimizer, is_wanted: bool) -> None:
    """A GradScaler then calls step() even after an overflow, with `found_inf` and `grad_scale` on the optimizer."""
    if is_wanted and not getattr(optimizer, "_step_supports_amp_scaling", False):
        vars(optimizer)["_step_supports_amp_scaling"] = _TAKEN_OVER
    elif not is_wanted and vars(optimizer).get("_step_supports_amp_scaling") == _TAKEN_OVER:
        del vars(optimizer)["_step_supports_amp_scaling"]


def forget_unscaling(scaler: object) -> None:
    """A GradScaler remembers unscale_() and step() until update(), and refuses to do either again."""
    getattr(scaler, "_per_optimizer_states", {}).clear()


def layer_versions(state_dict: Any) -> dict[str, Any]:
    """What tells load_state_dict that a module's `state_dict` is not in some older layout. It may be changed."""
    versions: dict[str, Any] = vars(state_dict).setdefault("_metadata", {}) if type(state_dict) is not dict else {}
    return versions


def runs_eagerly(function: _Function) -> _Function:
    """As torch.compiler.disable, but with no wrapper to pay for, and without importing the compiler."""
    vars(function)["_torchdynamo_disable"] = True
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def without_step_hooks(step: Any) -> Any:
    """A class's step(), as it was before torch wrapped it."""
    while getattr(step, "hooked", False) and hasattr(step, "__wrapped__"):
        step = step.__wrapped__
    return step


def with_step_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """`step` takes an optimizer first, whose step hooks then run around it."""
    return torch.optim.Optimizer.profile_hook_step(step)


def is_served_over_tcp(store: object) -> bool:
    """Whether a TCPStore lies beneath the prefixes of a group's store."""
    inner = getattr(store, "_underlying_non_prefix_store", None)
    return isinstance(inner, torch.distributed.TCPStore)  # type: ignore[attr-defined]


def _mark_each_changed(tensors: Sequence[torch.Tensor]) -> None:
    for tensor in tensors:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


# As torch.autograd.graph.increment_version, without its Python wrapper. An older torch's takes one tensor.
mark_changed: Callable[[Sequence[torch.Tensor]], None] = (
    torch._C._increment_version if torch.__version__ >= "2.6" else _mark_each_changed
)
