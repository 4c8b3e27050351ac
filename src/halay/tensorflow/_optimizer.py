"""DistributedOptimizer, and its form for the optimizers of tf.compat.v1.train."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from halay._api.compression import Compressor, NoneCompressor
from halay._api.gradient_options import check_passes, check_reduction
from halay._request import ReduceOp
from halay._runtime.process_sets import ProcessSet, global_process_set
from halay.tensorflow._adasum import AdasumOptimizer
from halay.tensorflow._gradients import GradientReducer, add_pass, divide
from halay.tensorflow._provenance import Provenance
from halay.tensorflow._wrapper import SUMS, Wrapper, count_pass, local_variable

v1 = tf.compat.v1


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoneCompressor,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = ReduceOp.Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: int | list[list[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """An optimizer that applies gradients reduced over the ranks. Takes a tf.compat.v1.train or Keras optimizer.

    With `backward_passes_per_step`, gradients are added up locally, and reduced and applied that seldom.
    `average_aggregated_gradients` then divides them by that number.

    With `op=Adasum`, each rank applies its own gradients, and the changes to the variables are combined.
    """
    if not isinstance(optimizer, v1.train.Optimizer):
        from halay.tensorflow import keras

        return keras.DistributedOptimizer(
            optimizer,
            name,
            device_dense,
            device_sparse,
            compression,
            sparse_as_dense,
            gradient_predivide_factor,
            op,
            backward_passes_per_step,
            average_aggregated_gradients,
            num_groups,
            groups,
            process_set,
            scale_local_gradients,
        )
    reduction = check_reduction(
        op, gradient_predivide_factor, compression, sparse_as_dense, process_set, num_groups, groups
    )
    if check_passes(backward_passes_per_step) > 1 and v1.executing_eagerly_outside_functions():
        raise ValueError(
            "With a tf.compat.v1.train optimizer, backward_passes_per_step works only in a session's graph. "
            "Use a Keras optimizer."
        )
    if isinstance(optimizer, Wrapper):
        optimizer = optimizer._optimizer
    divisor = backward_passes_per_step if average_aggregated_gradients else 1
    reducer = GradientReducer(reduction, scale_local_gradients)
    name = name or f"Distributed{type(optimizer).__name__}"
    if op == ReduceOp.Adasum:
        if average_aggregated_gradients:
            raise ValueError("With op=hvd.Adasum every pass is applied, so average_aggregated_gradients must be False.")
        return AdasumOptimizer(optimizer, name, use_locking, reducer, backward_passes_per_step)
    return _DistributedOptimizer(optimizer, name, use_locking, reducer, backward_passes_per_step, divisor)


class _DistributedOptimizer(Wrapper):
    def __init__(
        self, optimizer: Any, name: str, use_locking: bool, reducer: GradientReducer, passes: int, divisor: int
    ) -> None:
        super().__init__(optimizer, name, use_locking, reducer, passes)
        self._divisor = divisor
        self._provenance = Provenance(reducer, passes)

    def compute_gradients(self, *arguments: Any, **keywords: Any) -> list[tuple[Any, Any]]:
        pairs = self._optimizer.compute_gradients(*arguments, **keywords)
        variables = [variable for _, variable in pairs]
        grads, is_due = self._reduce([grad for grad, _ in pairs], variables)
        self._provenance.note(grads, variables, is_due)
        return list(zip(grads, variables, strict=True))

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Any, Any]], global_step: Any = None, name: str | None = None
    ) -> Any:
        pairs, is_due = self._provenance.reduce_the_rest(list(grads_and_vars), self._reduce)
        if is_due is None:
            return self._optimizer.apply_gradients(pairs, global_step=global_step, name=name)
        # The step counts every pass, as in Horovod.
        return tf.cond(
            is_due,
            lambda: tf.group(self._optimizer.apply_gradients(pairs, global_step=global_step)),
            lambda: tf.no_op() if global_step is None else tf.group(v1.assign_add(global_step, 1)),
            name=name,
        )

    def _reduce(self, grads: list[Any], variables: list[Any]) -> tuple[list[Any], Any]:
        if self._passes == 1:
            return self._reducer.reduce(grads, variables), None

        present = [index for index, grad in enumerate(grads) if grad is not None]
        is_due, totals = self._accumulate([grads[index] for index in present], [variables[index] for index in present])

        def reduce() -> list[Any]:
            reduced = self._reducer.reduce(totals, [variables[index] for index in present])
            return [divide(grad, self._divisor) for grad in reduced]

        for index, grad in zip(present, tf.cond(is_due, reduce, lambda: totals), strict=True):
            grads[index] = grad
        return grads, is_due

    def _accumulate(self, grads: list[Any], variables: list[Any]) -> tuple[Any, list[Any]]:
        """Whether this pass completes a step, and the sums over the step's passes so far."""
        is_due = tf.equal(count_pass(self._passes), 0)
        totals = []
        for grad, variable in zip(grads, variables, strict=True):
            shared = () if self._reducer.is_local(variable) else (SUMS,)
            held = local_variable(variable.shape, variable.dtype.base_dtype, *shared)
            totals.append(add_pass(held, grad, is_due))
        # Fetching `is_due` alone must run the pass too, or the branch that skips the update would lose it.
        with tf.control_dependencies(totals):
            return tf.identity(is_due), totals
