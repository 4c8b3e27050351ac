"""PyTorch beneath Keras 3."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch

import halay.torch
from halay._api.gradient_options import Reduction
from halay._keras._compat import layers_of
from halay._keras.backend import Backend, DenseReducer
from halay.torch._gradients import reduce_gradients


def _reduce(grads: list[Any], variables: list[Any], reduction: Reduction) -> list[Any]:
    """A gradient that only some ranks have counts as zero on the others."""
    # The reduction works in place on `.grad`, so it gets stand-ins and copies.
    holders = [keras.ops.convert_to_tensor(variable).detach() for variable in variables]
    for holder, grad in zip(holders, grads, strict=True):
        if grad is not None:
            holder.grad = torch.as_tensor(grad).detach().to(holder.device, holder.dtype, copy=True)
    # By position, because Keras numbers its names by what else a rank has built.
    names = tuple(f"gradient {place}" for place in range(len(holders)))
    reduce_gradients(holders, names, reduction, "Keras gradients", "", False)
    return [holder.grad for holder in holders]


class _Buffer:
    def __init__(self, value: torch.Tensor) -> None:
        self.value, self.shape = value, value.shape

    def assign(self, value: Any) -> None:
        self.value.copy_(keras.ops.convert_to_tensor(value))


class _Torch(Backend):
    def reducer(self, reduction: Reduction, scales_local: bool) -> DenseReducer:
        return DenseReducer(_reduce, reduction, scales_local)

    def untraced(self, function: Callable[..., Any]) -> Any:
        return torch.compiler.disable(function)

    def buffers(self, model: Any) -> list[Any]:
        """Those of torch's own modules, such as a BatchNorm's running statistics. Sparse ones cannot be sent."""
        layers = layers_of(model) if isinstance(model, keras.Layer) else []
        modules = [layer.module for layer in layers if isinstance(layer, keras.layers.TorchModuleWrapper)]
        found = []
        for module in modules:
            persistent = module.state_dict()
            found += [buffer for name, buffer in module.named_buffers() if name in persistent]
        return [_Buffer(buffer) for buffer in dict.fromkeys(found) if buffer.layout is torch.strided]

    def read(self, value: Any) -> Any:
        return super().read(value.value if isinstance(value, _Buffer) else value)

    def leftover(self, accumulator: Any) -> Any:
        return accumulator.value if accumulator.value.any() else None

    def broadcast_variables(self, variables: Sequence[Any], root_rank: int) -> None:
        with torch.no_grad():
            super().broadcast_variables(variables, root_rank)


backend = _Torch(keras, halay.torch)
