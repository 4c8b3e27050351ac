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
    """Each change takes the place of its weight's copy, so that this needs one copy of the model and not two."""
    names = tuple(
        sorted(name for name, p in parameters.items() if not is_lazy(p) and (p.requires_grad or p.grad is not None))
    )
    copies = [_weight(parameters[name]).clone() for name in names]
    try:
        result = update()
    except BaseException:
        copy_all([_weight(parameters[name]) for name in names], copies)
        raise
    weights = [_weight(parameters[name]) for name in names]  # Only now, as the update may have replaced `.data`.
    # One by one, so that the change of memory that several parameters share counts once.
    for index, weight in enumerate(weights):
        start = copies[index]
        copies[index] = weight - start
        weight.copy_(start)
    for weight, change in zip(weights, _combine(copies, names, reduction, label) if names else [], strict=True):
        weight.add_(change)
    return result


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


def _weight(parameter: Tensor) -> Tensor:
    return torch.view_as_real(parameter.detach()) if parameter.is_complex() else parameter.detach()
