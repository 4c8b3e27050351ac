"""A step with op=Adasum: each rank updates the weights by its own gradients, and Adasum combines the changes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from halay._api.calls import Preparing
from halay._api.gradient_options import Reduction
from halay._api.operands import Operands
from halay._api.signatures import for_reduction
from halay._request import Kind, ReduceOp, Request
from halay.torch._compat import copy_all
from halay.torch._tensors import adapter


def step_with_adasum(
    parameters: Mapping[str, Tensor], reduction: Reduction, label: str, update: Callable[[], Any]
) -> Any:
    """The changes are kept in the weights' own memory, so that this needs one copy of the model and not two."""
    names = tuple(
        sorted(name for name, p in parameters.items() if not is_lazy(p) and (p.requires_grad or p.grad is not None))
    )
    weights = [_as_real(parameters[name].detach()) for name in names]
    starts = [weight.clone() for weight in weights]
    try:
        result = update()
        with torch.no_grad():
            for weight, start in zip(weights, starts, strict=True):
                weight.sub_(start)
            changes = _combine(weights, names, reduction, label) if weights else []
            for start, change in zip(starts, changes, strict=True):
                start.add_(change)
        return result
    finally:
        copy_all(weights, starts)


def unscale(optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> bool:
    """Do what a GradScaler leaves to the optimizer. False if this rank's gradients have overflowed."""
    found_inf, scale = getattr(optimizer, "found_inf", None), getattr(optimizer, "grad_scale", None)
    if found_inf is not None and bool(found_inf):
        return False
    if scale is not None:
        for parameter in parameters.values():
            if parameter.grad is not None:
                parameter.grad.detach().div_(scale.to(parameter.device))
    vars(optimizer).update({name: None for name in ("found_inf", "grad_scale") if hasattr(optimizer, name)})
    return True


def _combine(changes: list[Tensor], names: tuple[str, ...], reduction: Reduction, label: str) -> list[Tensor]:
    compression = reduction.compression
    with Preparing(Kind.ALLREDUCE, label, reduction.process_set) as engine:
        sent, contexts = zip(*map(compression.compress, changes), strict=True)
        operands = Operands(adapter, sent, writable=True)
        signature = for_reduction(
            adapter, False, ReduceOp.Adasum, 1.0, 1.0, operands.forms, names, devices=operands.devices
        )
    engine.run(Request(signature, label, operands.sources, operands.sources, owner=operands))
    return list(map(compression.decompress, operands.results_in_place(), contexts))


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
