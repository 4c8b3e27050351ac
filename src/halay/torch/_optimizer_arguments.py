"""Checks DistributedOptimizer's arguments, and gives every parameter a name."""

import collections
from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer


def name_all(optimizer: Optimizer, known: dict[Tensor, str]) -> dict[Tensor, str]:
    names: dict[Tensor, str] = {}
    taken = set(known.values())
    for group_index, group in enumerate(optimizer.param_groups):
        for index, parameter in enumerate(group["params"]):
            name = f"param_groups[{group_index}][{index}]"
            while name in taken:
                name += "'"
            names.setdefault(parameter, known.get(parameter, name))
    return names


def check_names(named_parameters: Iterable[tuple[str, Tensor]], optimizer: Optimizer) -> dict[Tensor, str]:
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError("named_parameters must be (name, parameter) pairs, as model.named_parameters() gives.")
    repeated = [name for name, count in collections.Counter(name for name, _ in pairs).items() if count > 1]
    if repeated:
        raise ValueError(
            f"The names in named_parameters must be unique, but these repeat: {', '.join(repeated)}. "
            "For several models, use model.named_parameters(prefix=...)."
        )
    names = {parameter: str(name) for name, parameter in reversed(pairs)}
    unnamed = [name for parameter, name in name_all(optimizer, {}).items() if parameter not in names]
    if unnamed:
        raise ValueError(
            f"named_parameters lacks {len(unnamed)} of the optimizer's parameters, the first being {unnamed[0]}. "
            "Name them all, or leave the argument out."
        )
    return names
