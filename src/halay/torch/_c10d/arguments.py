"""The forms in which a group's methods may be called. torch's functions use one, and scripts may use the others."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, TypeAlias

from torch import Tensor

Tensors: TypeAlias = Sequence[Tensor]


def read_options(given: Sequence[Any], named: Mapping[str, Any]) -> Any:
    """One of torch's objects of options, or else a root, an op and a time-out, as far as the call has them."""
    if len(given) == 1 and hasattr(given[0], "timeout"):
        return given[0]
    if "opts" in named:
        return named["opts"]
    if unknown := named.keys() - {"root", "op", "timeout"}:
        raise TypeError(f"A process group's methods take no argument {min(unknown)!r}.")
    values = dict(named)
    for value in given:
        is_timeout = value is None or isinstance(value, timedelta)
        values["timeout" if is_timeout else "root" if isinstance(value, int) else "op"] = value
    return SimpleNamespace(rootRank=values.get("root", 0), reduceOp=values.get("op"), timeout=values.get("timeout"))


def only(tensors: Tensors | Tensor) -> Tensor:
    """A tensor, or a list with one for each of the process's GPUs."""
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"A rank takes part with one tensor, not {len(tensors)}. For several, use a coalesced call.")
    return tensors[0]


def only_list(lists: Any) -> Tensors:
    tensors: Tensors = lists[0] if len(lists) == 1 and not isinstance(lists[0], Tensor) else lists
    return tensors
