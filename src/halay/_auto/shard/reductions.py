"""Sums, norms and extremes of a whole spread tensor, for which the ranks exchange one number each."""

import math
from typing import Any

import torch

from halay._auto.shard import _compat
from halay._auto.shard.tensor import Spread, fills_store

_NORMS = {"linalg_vector_norm", "_foreach_norm"}
_OTHERS = {"sum", "mean", "max", "min", "amax", "amin", "any", "all"}


def reduce(operation: _compat.Operation, given: dict[str, Any]) -> Any:
    name, _, written, _ = _compat.traits(operation)
    if written or not (name in _NORMS or name in _OTHERS):
        return NotImplemented
    tensor = given["self"][0] if name == "_foreach_norm" else given["self"]
    is_of_all = given.get("dim") is None and not given.get("keepdim") and "other" not in given
    if not (is_of_all and isinstance(tensor, Spread) and fills_store(tensor)):
        return NotImplemented
    store = tensor._halay_store
    piece, dtype = store.piece, given.get("dtype") or tensor.dtype
    if name not in ("any", "all") and not (piece.is_floating_point() and dtype.is_floating_point):
        return NotImplemented
    # Sums in 16 bits would round, or overflow, on each rank.
    wide = torch.promote_types(torch.promote_types(dtype, piece.dtype), torch.float32)
    order = given.get("ord", 2)
    if name in _NORMS:
        own = torch.linalg.vector_norm(piece, order, dtype=wide)
    elif name in ("sum", "mean"):
        own = piece.sum(dtype=wide)
    else:
        own = getattr(piece, name)()
        dtype = own.dtype
    parts = torch.tensor(store.exchange(f"the {name}", own.item()), dtype=torch.float64, device="cpu")
    if name in _NORMS:
        total = torch.linalg.vector_norm(parts, order) if order else parts.sum()
    elif name == "mean":
        total = parts.sum() / math.prod(tensor.shape)
    else:
        total = getattr(parts, name)()
    total = total.to(dtype).to(piece.device)
    return [total] if name == "_foreach_norm" else total
