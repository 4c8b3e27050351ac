"""Gradients that each rank has added up, but that are not reduced yet, when an elastic state is synced."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from halay._api.objects import broadcast_object
from halay._api.signatures import for_reduction
from halay._graphs.frames import adapter
from halay._native import address_of
from halay._request import ReduceOp
from halay._runtime.process_sets import engine_of, global_process_set

_LABEL = "state.sync()"


def pool(sums: Sequence[Any], commit: int) -> list[Any]:
    """On rank 0, the mean of the NumPy arrays `sums` over the ranks that hold its commit. Elsewhere nothing.

    The sync then gives that mean to all, so the step's average is what it would have been without the newcomers.
    """
    engine = engine_of(global_process_set)
    own = (commit, [array.shape for array in sums])
    roots_commit, shapes = roots = broadcast_object(own, 0, _LABEL)
    if roots_commit < 0 or not shapes:
        return []

    def total(part: Any, shape: tuple[int, ...]) -> Any:
        array = np.array(part, np.float64, order="C") if own == roots else np.zeros(shape)
        signature = for_reduction(adapter, False, ReduceOp.Sum, 1.0, 1.0, ((("float64", 8), shape),))
        engine.allreduce(signature, _LABEL, [address_of(array)], [address_of(array)], array)
        return array

    count, means = total(1, ()), []
    for index, shape in enumerate(shapes):
        found = total(sums[index] if own == roots else None, shape)
        if engine.me == 0:
            means.append(np.asarray(found / count).astype(sums[index].dtype))
    return means
