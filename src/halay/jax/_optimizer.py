"""Optax transformations. Their states are of Optax's own types, so a checkpoint opens without Halay."""

from typing import Any

import jax
import jax.numpy as jnp

from halay._api.compression import Compressor, NoneCompressor
from halay._api.gradient_options import Reduction, check_passes, check_reduction
from halay._request import ReduceOp
from halay._runtime.process_sets import ProcessSet, global_process_set
from halay.jax._gradients import reduce_gradients


def allreduce_gradients(
    *,
    compression: Compressor = NoneCompressor,
    op: int = ReduceOp.Average,
    gradient_predivide_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """An Optax transformation that averages gradients over the ranks. Put it first in `optax.chain`."""
    reduction = check_reduction(op, gradient_predivide_factor, compression, False, process_set)
    return _import_optax().stateless(lambda grads, params: reduce_gradients(grads, reduction))


def DistributedOptimizer(
    optimizer: Any,
    *,
    compression: Compressor = NoneCompressor,
    backward_passes_per_step: int = 1,
    op: int = ReduceOp.Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Wrap an Optax optimizer, so that it sees gradients averaged over the ranks. The state stays the optimizer's.

    With `backward_passes_per_step`, that many gradients are summed on each rank, or averaged if
    `average_aggregated_gradients`, and then reduced once. The updates in between are zeros, and the state is an
    `optax.MultiStepsState`.
    """
    optax = _import_optax()
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"DistributedOptimizer needs an Optax optimizer, such as optax.adam(1e-3), not {optimizer!r}. "
            "For a Keras optimizer use halay.keras."
        )
    reduction = check_reduction(op, gradient_predivide_factor, compression, False, process_set)
    inner = optax.with_extra_args_support(optimizer)
    if check_passes(backward_passes_per_step) > 1:
        return _accumulating(inner, reduction, backward_passes_per_step, average_aggregated_gradients)

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        return inner.update(reduce_gradients(grads, reduction), state, params, **extra)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _accumulating(inner: Any, reduction: Reduction, passes: int, averages: bool) -> Any:
    """`optax.MultiSteps` runs its optimizer in every pass, and so would communicate in each."""
    optax = _import_optax()

    def init(params: Any) -> Any:
        return optax.MultiStepsState(jnp.int32(0), jnp.int32(0), inner.init(params), _zeros(params))

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        totals = jax.tree.map(lambda total, grad: total + grad.astype(total.dtype), state.acc_grads, grads)

        def apply(combined: Any) -> Any:
            return inner.update(combined, state.inner_opt_state, params, **extra)

        def step() -> Any:
            combined = jax.tree.map(lambda total: total / passes, totals) if averages else totals
            updates, inner_state = apply(reduce_gradients(combined, reduction))
            steps = optax.safe_increment(state.gradient_step)
            return updates, optax.MultiStepsState(jnp.int32(0), steps, inner_state, _zeros(totals))

        def wait() -> Any:
            # Both branches must give the same types, and an optimizer may change its state's in the first step.
            updates, stepped = jax.eval_shape(apply, totals)
            inner_state = jax.tree.map(_cast_like, state.inner_opt_state, stepped)
            return _zeros(updates), optax.MultiStepsState(state.mini_step + 1, state.gradient_step, inner_state, totals)

        is_due = state.mini_step + 1 >= passes
        if isinstance(is_due, jax.core.Tracer):
            return jax.lax.cond(is_due, step, wait)
        return step() if is_due else wait()  # An eager cond would be compiled anew in every pass.

    return optax.GradientTransformationExtraArgs(init, update)


def _zeros(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)


def _cast_like(x: Any, like: Any) -> Any:
    return x if getattr(x, "dtype", None) == like.dtype else jnp.asarray(x, like.dtype)


def _import_optax() -> Any:
    try:
        import optax
    except ModuleNotFoundError as error:
        if error.name != "optax":
            raise
        raise ModuleNotFoundError("Halay's JAX optimizers need Optax. Run `pip install optax`.", name="optax") from None
    return optax
