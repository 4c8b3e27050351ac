"""Looks at many tensors at once, in a small part of the time that `adapter.address` takes on each."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from halay._api.signatures import Form
from halay._native import glance_at_all
from halay.torch._tensors import adapter

_MOST_KNOWN = 64
_READERS = adapter.readers()


class Plain(NamedTuple):
    pointers: list[int]
    forms: tuple[Form, ...]


# By the core's key: the forms, the sizes in bytes, and whether any is complex.
_known: dict[bytes, tuple[tuple[Form, ...], list[int], bool]] = {}


def find_plain(tensors: Sequence[Tensor]) -> Plain | None:
    """None unless all are contiguous tensors in host memory of their own, as a step's gradients usually are."""
    if (seen := glance_at_all(_READERS, tuple(tensors), (Tensor.is_neg,))) is None:
        return None
    pointers, key = seen
    if (known := _known.get(key)) is None:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        described = tuple((tensor.dtype, tensor.shape) for tensor in tensors)
        known = _known[key] = described, [tensor.nbytes for tensor in tensors], any(map(Tensor.is_complex, tensors))
    forms, sizes, has_complex = known
    if has_complex and any(map(Tensor.is_conj, tensors)):
        return None
    ends = sorted(map(operator.add, pointers, sizes))
    return Plain(pointers, forms) if all(map(operator.le, ends, sorted(pointers)[1:])) else None
