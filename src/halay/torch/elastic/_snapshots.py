"""Copies tensors to plain data in host memory, and back. Checkpoints hold this form, so it must stay readable."""

import collections
import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halay.torch._compat import sparse_parts

# (_DENSE, shape, dtype, type of device, bytes) and (_SPARSE, shape, indices, values).
_DENSE, _SPARSE = "halay: dense tensor", "halay: sparse tensor"

Memo = dict[int, Any]


def freeze(value: Any, memo: Memo | None = None) -> Any:
    """A deep copy, in which the tensors of lists, tuples and dicts are plain data. `memo` is as in `copy.deepcopy`."""
    memo = {} if memo is None else memo
    if id(value) in memo or not isinstance(value, Tensor):
        return _map(freeze, value, memo)
    if type(value) in (Tensor, torch.nn.Parameter) and not (value.is_quantized or value.is_nested):
        if value.layout is torch.strided:
            block = np.empty(value.numel() * value.element_size(), np.uint8)
            _view(block, value.dtype, value.shape).copy_(value.detach())
            return _DENSE, tuple(value.shape), str(value.dtype).removeprefix("torch."), value.device.type, block
        if value.is_sparse:
            return _SPARSE, tuple(value.shape), *map(freeze, sparse_parts(value))
    return value.detach().to("cpu", copy=True)


def thaw(value: Any, memo: Memo | None = None, stays_on_host: bool = False) -> Any:
    """A tensor goes to this rank's current device of its type, or stays on the CPU if there is none."""
    memo = {} if memo is None else memo
    if not _is_frozen_tensor(value):
        return _map(thaw, value, memo)
    if value[0] == _SPARSE:
        _, shape, indices, values = value
        return torch.sparse_coo_tensor(thaw(indices), thaw(values), shape, check_invariants=False)
    _, shape, dtype, device, block = value
    is_there = (
        not stays_on_host and device != "cpu" and hasattr(torch, device) and getattr(torch, device).is_available()
    )
    return _view(block, getattr(torch, dtype), shape).to(device if is_there else "cpu", copy=True)


def shape_of(frozen: Any) -> tuple[int, ...]:
    return tuple(frozen[1] if _is_frozen_tensor(frozen) else getattr(frozen, "shape", ()))


def _is_frozen_tensor(value: object) -> bool:
    return type(value) is tuple and len(value) > 3 and isinstance(value[0], str) and value[0] in (_DENSE, _SPARSE)


def _map(convert: Callable[[Any, Memo], Any], value: Any, memo: Memo) -> Any:
    kind = type(value)
    if value is None or kind in (int, float, bool, str):
        return value
    if id(value) not in memo:
        if kind in (list, tuple):
            return kind(convert(item, memo) for item in value)
        if kind in (dict, collections.OrderedDict, collections.defaultdict):
            converted = copy.copy(value)
            converted.update((key, convert(item, memo)) for key, item in value.items())
            return converted
    return copy.deepcopy(value, memo)


def _view(block: np.ndarray[Any, Any], dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if not block.size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(block).view(dtype).view(shape)
