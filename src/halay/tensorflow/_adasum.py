"""Adasum around an optimizer of tf.compat.v1.train: each rank updates by itself, and the changes are combined."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from halay.tensorflow._wrapper import PASSES, Wrapper, count_pass, local_variable


class AdasumOptimizer(Wrapper):
    def compute_gradients(self, *arguments: Any, **keywords: Any) -> Any:
        return self._optimizer.compute_gradients(*arguments, **keywords)

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Any, Any]], global_step: Any = None, name: str | None = None
    ) -> Any:
        pairs = list(grads_and_vars)
        shared = [(grad, variable) for grad, variable in pairs if not self._reducer.is_local(variable)]
        variables = [variable for _, variable in shared]
        # By position, so that it is a mismatch if the ranks update different variables.
        updated = {index: variable for index, (grad, variable) in enumerate(shared) if grad is not None}
        is_due, starts = self._find_starts(updated)
        with tf.control_dependencies(list(starts.values())):
            update = self._optimizer.apply_gradients(pairs, global_step=global_step)

        def combine() -> dict[int, Any]:
            changes = [ends[index] - starts[index] if index in ends else None for index in range(len(variables))]
            combined = self._reducer.reduce(changes, variables)
            return {index: starts[index] + combined[index] for index in ends}

        with tf.control_dependencies([update]):
            # Outside the branches, which cannot hold a reference variable.
            ends = {index: variable.read_value() for index, variable in updated.items()}
            values = combine() if is_due is None or not ends else tf.cond(is_due, combine, lambda: ends)
            return tf.group([variable.assign(values[index]) for index, variable in updated.items()], name=name)

    def _find_starts(self, variables: dict[int, Any]) -> tuple[Any, dict[int, Any]]:
        """Whether this pass completes a step, unless all do, and the values from which the step began."""
        if self._passes == 1:
            return None, {index: _copy(variable) for index, variable in variables.items()}
        place = count_pass(self._passes)
        starts = {}
        for index, variable in variables.items():
            held = local_variable(variable.shape, variable.dtype.base_dtype, PASSES)
            starts[index] = held.assign(tf.where(tf.equal(place, 1), _copy(variable), held)).read_value()
        return tf.equal(place, 0), starts


def _copy(variable: Any) -> Any:
    """What is read from a reference variable shares its memory, and would change with it."""
    value = variable.read_value()
    return value if variable.dtype == variable.dtype.base_dtype else tf.raw_ops.DeepCopy(x=value)
