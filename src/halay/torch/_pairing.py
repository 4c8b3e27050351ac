"""How the ranks know which of their optimizers and parameters belong together: by a number, and by names."""

import collections
from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

from halay._api.objects import allgather_object
from halay._runtime.process_sets import ProcessSet, global_process_set

# Optimizers are numbered in the order of creation, among those that span the same ranks. No ranks stand for all.
_created: collections.Counter[tuple[int, ...]] = collections.Counter()


def next_number(process_set: ProcessSet) -> int:
    ranks = () if process_set is global_process_set else tuple(process_set.ranks)
    _created[ranks] += process_set.included()
    return _created[ranks]


def reserve_number(number: int, ranks: tuple[int, ...] = ()) -> None:
    """New optimizers get higher ones."""
    _created[ranks] = max(_created[ranks], number)


def agree_on_numbers() -> None:
    """An elastic function may make optimizers in each call, and a newcomer has missed the earlier calls."""
    for theirs in allgather_object(dict(_created), "elastic.run"):
        for ranks, number in theirs.items():
            reserve_number(number, ranks)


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
