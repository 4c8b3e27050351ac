"""Spreads each large parameter as soon as a module takes it, so that a model is never whole."""

import gc
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from halay._auto.lockstep import lockstep
from halay._auto.shard import _compat, meetings, memory, operations, store
from halay._auto.shard.tensor import Spread, alias, attributes, spread, whole
from halay._auto.torch._compat import has_gradient_hooks
from halay._auto.torch.policy import policy

# Smaller tensors, such as biases, would save less memory than their exchanges cost in time.
SMALLEST = 2**14
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Another module may share one of these, and must not spread it again.
_kept_whole: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()
_waiting: "weakref.WeakValueDictionary[int, nn.Parameter]" = weakref.WeakValueDictionary()
# Theirs are drawn at once, since the garbage collector may end the wait at another time on each rank.
_labels: dict[int, int] = {}


def install() -> None:
    Spread.dispatch = operations.dispatch
    policy.is_spread, policy.prepare, policy.trying = True, _prepare, meetings.trying
    policy.is_sharded = lambda tensor: isinstance(tensor, Spread)
    nn.modules.module.register_module_parameter_registration_hook(_when_registered)
    _compat.after_conversion(_when_converted)
    _guard_data()


def is_worth_spreading(tensor: Tensor) -> bool:
    is_ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_meta
    return is_ordinary and tensor.dtype in _DTYPES and tensor.numel() >= max(SMALLEST, lockstep.size)


def _prepare(model: nn.Module) -> None:
    """Before a call, for what is still whole: it has waited, or its module is lazy or was unpickled."""
    if _waiting and any(id(parameter) in _waiting for parameter in model.parameters()):
        gc.collect()  # The ranks must agree on whether the script still holds its memory.
    for module in model.modules():
        for parameter in _compat.own_parameters(module):
            if _needs_whole_weight(module):
                _make_whole(parameter)
            else:
                _make_spread(parameter)
    store.free_lodgings()
    memory.note_model(model)


def _when_registered(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    _spread_when_free([parameter])


def _when_converted(module: nn.Module) -> None:
    """A module that was built on the meta device gets its memory so."""
    _spread_when_free(_compat.own_parameters(module))


def _spread_when_free(parameters: Iterable[nn.Parameter]) -> None:
    """After `self.weight = nn.Parameter(w)` a constructor may still fill `w`. So it waits until `w` is gone."""
    if not lockstep.can_meet:
        return
    for parameter in filter(is_worth_spreading, parameters):
        if id(parameter) not in _waiting:
            _waiting[id(parameter)] = parameter
            _labels[id(parameter)] = next(store.labels)
    for parameter in list(_waiting.values()):
        if not _compat.shares_memory(parameter):
            _make_spread(parameter)


def _needs_whole_weight(module: nn.Module) -> bool:
    """Sparse gradients need their own optimizers, and `max_norm` rewrites the rows that a rank looks up."""
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and (module.sparse or module.max_norm is not None)


def _make_spread(parameter: nn.Parameter) -> None:
    label = _labels.pop(id(parameter)) if _waiting.pop(id(parameter), None) is not None else None
    if is_worth_spreading(parameter) and not (has_gradient_hooks(parameter) or id(parameter) in _kept_whole):
        divide = alias if _compat.shares_memory(parameter) else spread
        with torch.inference_mode(parameter.is_inference()):
            _become(parameter, nn.Parameter(divide(parameter, label), parameter.requires_grad))


def _make_whole(parameter: nn.Parameter) -> None:
    if _waiting.pop(id(parameter), None) is not None:
        del _labels[id(parameter)]
    if isinstance(parameter, Spread):
        with torch.inference_mode(parameter.is_inference()):
            _become(parameter, nn.Parameter(whole(parameter), parameter.requires_grad))
        _kept_whole[id(parameter)] = parameter


def _become(parameter: nn.Parameter, other: nn.Parameter) -> None:
    """The object stays the same, since the script, an optimizer or another module may hold it."""
    vars(other).update(attributes(parameter))
    if (gradient := parameter.grad) is not None and not isinstance(gradient, Spread):
        other.grad = spread(gradient) if isinstance(other, Spread) else gradient
    elif gradient is not None:
        other.grad = whole(gradient)
    try:
        torch.utils.swap_tensors(parameter, other)
    except RuntimeError:  # A view or a graph holds its memory. It stays as it is, and the report counts it.
        _kept_whole[id(parameter)] = parameter


def _guard_data() -> None:
    """`plain.data = spread` would leave a tensor that has no memory."""

    def assign(tensor: Tensor, value: Tensor) -> None:
        if isinstance(value, Spread):
            elements = value._halay_store.lodging()
            value = elements.as_strided(value.shape, value.stride(), elements.storage_offset() + value.storage_offset())
        _compat.own_data.__set__(tensor, value)

    Tensor.data = property(_compat.own_data.__get__, assign)  # type: ignore[assignment]
