"""The arguments that every framework's DistributedOptimizer shares."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from halay._api.compression import Compressor
from halay._api.signatures import check_op
from halay._request import ReduceOp
from halay._runtime import current
from halay._runtime.process_sets import ProcessSet, check_process_set


# Hashed by identity, as a compressor may be unhashable.
@dataclass(frozen=True, eq=False)
class Reduction:
    """How gradients are reduced."""

    op: int
    predivide: float
    compression: Compressor
    sparse_as_dense: bool
    process_set: ProcessSet

    @property
    def scales(self) -> tuple[float, float]:
        """The prescale and postscale factors."""
        return 1 / self.predivide, self.predivide

    def is_needed(self) -> bool:
        return self.process_set.included() and current.require_session().placement.size > 1


def check_reduction(
    op: int,
    predivide: float,
    compression: Compressor,
    sparse_as_dense: bool,
    process_set: ProcessSet,
    num_groups: int = 0,
    groups: int | list[list[Any]] | None = None,
) -> Reduction:
    """Halay groups the gradients itself, so the groups are checked but change nothing."""
    check_process_set(process_set)
    if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise TypeError(
            f"compression must have compress() and decompress(), as hvd.Compression.fp16 has, not be {compression!r}."
        )
    if check_op(op) is not ReduceOp.Average and predivide != 1:
        raise ValueError("gradient_predivide_factor works only with op=hvd.Average.")
    if not 0 < predivide < math.inf:
        raise ValueError(f"gradient_predivide_factor must be above 0, not {predivide}.")
    if num_groups:
        warnings.warn("`num_groups` is deprecated. Use `groups`.", DeprecationWarning, stacklevel=3)
    _check_groups(num_groups if groups is None else groups)
    return Reduction(op, float(predivide), compression, bool(sparse_as_dense), process_set)


def check_passes(passes: int) -> int:
    """A count of passes would never equal a fraction."""
    if not passes >= 1 or passes % 1 != 0:
        raise ValueError(f"backward_passes_per_step must be 1 or more, and a whole number, not {passes!r}.")
    return passes


def weights_of(local_layers: Any) -> list[Any]:
    """The trainable weights of None, a Keras layer, or several."""
    layers = [] if local_layers is None else local_layers if isinstance(local_layers, Iterable) else [local_layers]
    weights = []
    for layer in layers:
        if not hasattr(layer, "trainable_weights"):
            raise ValueError(f"local_layers must be Keras layers, not {type(layer).__name__}.")
        if not getattr(layer, "built", True):
            raise ValueError(f'The local layer "{layer.name}" has no weights yet. Build or call it first.')
        weights += layer.trainable_weights
    return weights


def _check_groups(groups: int | list[list[Any]]) -> None:
    if isinstance(groups, int) and groups >= 0:
        return
    is_nested = isinstance(groups, list) and all(isinstance(group, Iterable) for group in groups)
    members = [member for group in groups for member in group] if is_nested else [None]  # type: ignore[union-attr]
    if not all(hasattr(member, "shape") for member in members):
        raise ValueError("groups must be a non-negative integer, or a list of lists of parameters.")
    if len(set(map(id, members))) < len(members):
        raise ValueError("A parameter can appear only once in groups.")
