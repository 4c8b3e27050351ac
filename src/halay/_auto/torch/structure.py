"""What can be told about a module without running it."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from torch import nn

from halay._auto.torch import fingerprints
from halay._auto.torch._compat import children, has_global_hooks, has_own_parameters, hooks_of, plain_call
from halay._auto.torch.policy import policy

# Gathering their results would take longer than computing them.
_CHEAP = (
    nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.PReLU, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d,
    nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d,
)  # fmt: skip
_keras_depth = 0


def family(module: nn.Module) -> list[nn.Module]:
    """As `modules()`, in a fraction of the time."""
    found, seen = [module], {id(module)}
    for parent in found:
        for child in children(parent):
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def is_worth_splitting(modules: list[nn.Module]) -> bool:
    """Losses, metrics and transforms are modules too, but have no weights."""
    return any(has_own_parameters(module) and not isinstance(module, _CHEAP) for module in modules)


def is_lazy(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, itertools.chain(module.parameters(), module.buffers())))


def find_obstacle(modules: list[nn.Module]) -> str:
    """A hook must see the whole batch, unless it is one of torch's that only prepares a weight."""
    if len(modules) > 1 and has_global_hooks():
        return "a global hook watches its layers"
    for module in modules[1:]:
        for hook in hooks_of(module):
            is_torchs = str(getattr(hook, "__module__", "")).startswith(("torch.nn.utils", "torch.nn.modules.lazy"))
            if not is_torchs:
                return f"a hook watches its {type(module).__name__}"
    return ""


def fingerprint_weights(module: nn.Module, turn: int | None) -> list[fingerprints.Fingerprint]:
    """Of all, or of the one whose turn it is. What makes ranks drift apart, such as a learning rate, moves them all."""
    if turn is None:
        weights = [*module.parameters(), *module.buffers()]
    else:
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        weights = weights and [weights[turn % len(weights)]]
    return [fingerprints.of_sample(weight) for weight in weights if not policy.is_sharded(weight)]


def call_with_forward(module: nn.Module, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the module with `run(forward, args, kwargs)` in place of its forward. Its own hooks stay outside."""
    forward, own = module.forward, vars(module)
    if not hooks_of(module) and not has_global_hooks():
        return run(forward, args, kwargs)
    before = {name: own[name] for name in ("forward",) if name in own}

    def put_back() -> None:
        if own.get("forward") is stand_in:
            del own["forward"]
            own.update(before)

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        put_back()
        return run(forward, args, kwargs)

    own["forward"] = stand_in
    try:
        return plain_call(module, *args, **kwargs)
    finally:
        put_back()


def is_keras_layer(module: nn.Module) -> bool:
    """Keras's layers are modules on its torch back end. They are split where its other back ends are."""
    return _has_keras_layer(type(module).__mro__)


def is_inside_keras() -> bool:
    return _keras_depth > 0


def call_keras_layer(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    global _keras_depth
    _keras_depth += 1
    try:
        return plain_call(module, *args, **kwargs)
    finally:
        _keras_depth -= 1


@functools.lru_cache(maxsize=1024)
def _has_keras_layer(classes: tuple[type, ...]) -> bool:
    return any(base.__name__ == "Layer" and base.__module__.startswith("keras.") for base in classes)
