"""Finds and replaces the tensors in a call's arguments and results, whatever they are packed in."""

import copy
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_OPAQUE = (*_PLAIN, nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)
_DEPTH = 7


def flatten(tree: Any) -> tuple[list[Tensor], list[Any]]:
    """Each tensor once, and an outline of all else: the kinds of containers, their keys, and the other values."""
    tensors: dict[int, Tensor] = {}
    outline: list[Any] = []
    _visit(tree, (), tensors, outline)
    return list(tensors.values()), outline


def replace(tree: Any, change: Callable[[Tensor], Tensor], parents: tuple[int, ...] = ()) -> Any:
    """A copy with other tensors. What holds none is not copied."""
    if isinstance(tree, Tensor):
        return change(tree)
    parts = list(_parts(tree, parents) or ())
    changed = [replace(part, change, (*parents, id(tree))) for _, part in parts]
    if all(new is old for new, (_, old) in zip(changed, parts, strict=True)):
        return tree
    if isinstance(tree, tuple):
        return tree._make(changed) if hasattr(tree, "_make") else type(tree)(changed)
    other = copy.copy(tree)
    for (key, _), new in zip(parts, changed, strict=True):
        (other if isinstance(tree, list | dict) else vars(other))[key] = new
    if isinstance(tree, dict) and getattr(other, "__dict__", None):  # Some keep each entry as an attribute too.
        vars(other).update({key: other[key] for key, old in parts if vars(other).get(key) is old})
    return other


def lengths(tree: Any, parents: tuple[int, ...] = ()) -> set[int]:
    """Of the lists and NumPy arrays, which stay whole."""
    if isinstance(tree, Tensor):
        return set()
    found = {len(tree)} if isinstance(tree, list) or (isinstance(tree, np.ndarray) and tree.ndim) else set()
    if isinstance(tree, list) and tree and isinstance(tree[0], Tensor):
        return set()
    return found.union(*(lengths(part, (*parents, id(tree))) for _, part in _parts(tree, parents) or ()))


def substitute(tree: Any, old: list[Tensor], new: list[Tensor]) -> Any:
    by_id = dict(zip(map(id, old), new, strict=True))
    return replace(tree, lambda tensor: by_id[id(tensor)])


def _visit(node: Any, parents: tuple[int, ...], tensors: dict[int, Tensor], outline: list[Any]) -> None:
    """No closure: one that calls itself is a cycle, which would keep the tensors until the collector runs."""
    if isinstance(node, Tensor):
        tensors.setdefault(id(node), node)
        outline.append(Tensor)
    elif (parts := _parts(node, parents)) is None:
        outline.append(node)
    else:
        outline.append(type(node))
        for key, part in parts:
            outline.extend([key] if isinstance(key, str) else ())
            _visit(part, (*parents, id(node)), tensors, outline)


def _parts(node: Any, parents: tuple[int, ...]) -> Iterator[tuple[Any, Any]] | None:
    if isinstance(node, _OPAQUE) or len(parents) > _DEPTH or id(node) in parents:
        return None
    if isinstance(node, tuple | list):
        return enumerate(node)
    if isinstance(node, dict):
        return iter(node.items())
    return iter(vars(node).items()) if type(getattr(node, "__dict__", None)) is dict else None
