"""Tells gradients that an optimizer has reduced from those that a script computed by itself.

Optimizers of tf.compat.v1 and tf_keras reduce as they compute, but can also be given gradients to apply.
"""

import collections
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from halay.tensorflow._gradients import GradientReducer, identity

# Of one variable's gradients that were computed and never applied.
_REMEMBERED = 16

# From gradients and their variables to the reduced gradients and their `is_due`.
_Reduce = Callable[[list[Any], list[Any]], tuple[list[Any], Any]]


@dataclass(eq=False)
class _Computation:
    outputs: list[weakref.ref[Any]]
    is_due: Any
    is_eager: bool
    # By identity. They are held, so that no other takes one's identity.
    variables: dict[int, Any]
    unapplied: set[int]

    def descendants(self) -> set[int]:
        """The ids of its outputs and, in a graph, of all that is computed from them."""
        pending = [tensor for tensor in (output() for output in self.outputs) if tensor is not None]
        found = set()
        while pending:
            tensor = pending.pop()
            if id(tensor) not in found and tf.is_symbolic_tensor(tensor):
                pending += [output for op in tensor.consumers() for output in op.outputs]
            found.add(id(tensor))
        return found


class Provenance:
    def __init__(self, reducer: GradientReducer, passes: int) -> None:
        self._reducer = reducer
        self._accumulates = passes > 1
        self._computations: dict[int, collections.deque[_Computation]] = {}

    def note(self, grads: Sequence[Any], variables: Sequence[Any], is_due: Any) -> None:
        """These are reduced. `is_due` says whether they are to be applied, if that depends on the pass."""
        by_identity = {identity(variable): variable for variable in variables}
        outputs = [weakref.ref(_values(grad)) for grad in grads if grad is not None]
        computation = _Computation(outputs, is_due, tf.executing_eagerly(), by_identity, set(by_identity))
        for key in by_identity:
            self._computations.setdefault(key, collections.deque(maxlen=_REMEMBERED)).append(computation)

    def reduce_the_rest(self, pairs: list[Any], reduce: _Reduce) -> tuple[list[Any], Any]:
        """The pairs, all reduced, and their `is_due`."""
        fresh, is_due = self._sort_out(pairs)
        if fresh:
            variables = [pairs[index][1] for index in fresh]
            grads, is_due = reduce([pairs[index][0] for index in fresh], variables)
            for index, grad, variable in zip(fresh, grads, variables, strict=True):
                pairs[index] = grad, variable
        return pairs, is_due

    def _sort_out(self, pairs: Sequence[tuple[Any, Any]]) -> tuple[list[int], Any]:
        """The indices of the pairs that still need reducing, and the `is_due` of the others."""
        is_repeatable = self._reducer.is_repeatable() and not self._accumulates
        descendants: dict[_Computation, set[int]] = {}
        fresh, sources = [], set()
        for index, (grad, variable) in enumerate(pairs):
            key = identity(variable)
            candidates = self._computations.get(key, ())
            if grad is None:
                continue
            for candidate in set(candidates) - descendants.keys():
                descendants[candidate] = candidate.descendants()
            origins = [candidate for candidate in candidates if id(_values(grad)) in descendants[candidate]]
            waiting = [candidate for candidate in candidates if key in candidate.unapplied]
            if waiting and not origins and not is_repeatable:
                if not tf.executing_eagerly() or not waiting[-1].is_eager:
                    raise _cannot_tell()
                origins = waiting[-1:]  # An eager tensor has no history, so a clipped one is taken on trust.
            for origin in origins or waiting:
                origin.unapplied.discard(key)
            sources.update(origins)
            fresh += [] if origins else [index]
        if not sources:
            return list(range(len(pairs))), None
        if self._accumulates and (fresh or len(sources) > 1):
            raise _cannot_tell()
        return fresh, sources.pop().is_due


def _values(grad: Any) -> Any:
    return grad.values if isinstance(grad, tf.IndexedSlices) else grad


def _cannot_tell() -> ValueError:
    return ValueError(
        "apply_gradients() cannot tell which of these gradients are reduced already. Compute them all with one call "
        "of the optimizer's compute_gradients(), in the function that applies them, or compute them all without it."
    )
