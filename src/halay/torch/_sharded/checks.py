"""Refuses what cannot be updated in pieces."""

import itertools
from collections.abc import Mapping

from torch import Tensor, optim

from halay._request import ReduceOp
from halay.torch._compat import without_step_hooks
from halay.torch._sharded.layout import Form
from halay.torch._tensors import adapter

# A trial could not prove another class right: it may use a norm only at some sizes, steps or values.
_ELEMENT_WISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adadelta, optim.Adagrad, optim.Adamax),
    *(optim.ASGD, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop),
)
_UPDATE_METHODS = {"step", "_init_group"}


def check_optimizer(optimizer: optim.Optimizer, plain: type[optim.Optimizer], op: int) -> None:
    if op == ReduceOp.Adasum:
        raise ValueError("Adasum needs every rank's own update of every weight. Use shard=True or op=hvd.Adasum.")
    derived = itertools.takewhile(lambda kind: kind not in _ELEMENT_WISE, plain.__mro__)
    if not issubclass(plain, _ELEMENT_WISE) or any(_changes_update(kind, plain) for kind in derived):
        known = ", ".join(kind.__name__ for kind in _ELEMENT_WISE)
        raise ValueError(
            f"shard=True cuts parameters into pieces, which is right only for an element-wise update. That of "
            f"{plain.__name__} is not known to be one. Leave shard out, or use one of torch.optim's {known}."
        )
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ValueError("Autograd cannot follow a sharded step. Use shard=True or differentiable=True.")


def _changes_update(kind: type, plain: type[optim.Optimizer]) -> bool:
    known = next(base for base in plain.__mro__ if base in _ELEMENT_WISE)
    # Torch may give a class a step() of its own, which only adds the hooks.
    own = {name: without_step_hooks(vars(kind)[name]) for name in _UPDATE_METHODS & vars(kind).keys()}
    return any(method is not without_step_hooks(getattr(known, name, None)) for name, method in own.items())


def check_parameters(parameters: Mapping[str, Tensor]) -> None:
    spans = []
    for name, parameter in parameters.items():
        adapter.address(parameter)
        if not Form.of(parameter).in_memory_order(parameter).is_contiguous() or parameter.is_conj():
            raise ValueError(
                f'shard=True cannot cut "{name}", a view with gaps or a lazy conjugate. Make it a clone().'
            )
        if parameter.numel():
            spans.append((str(parameter.device), parameter.data_ptr(), parameter.nbytes, name))
    for (device, start, size, name), (other_device, other_start, _, other) in itertools.pairwise(sorted(spans)):
        if device == other_device and other_start < start + size:
            raise ValueError(
                f'"{name}" and "{other}" share memory, so with shard=True one\'s update would overwrite the other\'s. '
                "To tie them, use one Parameter in both places."
            )
