"""The collectives under differentiation and vmap.

Tangents are exact. Gradients have Horovod's scale, as in `halay.torch._autograd`: against the gradient of the sum of
all ranks' losses, allgather and broadcast divide by the number of ranks, and reducescatter multiplies by it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching

from halay._graphs.instruction import Action
from halay._request import ReduceOp
from halay.jax._primitive import WITH_COUNTS, Plan, bind, collective_p

_STACKED: dict[int, Callable[..., Any]] = {ReduceOp.Min: jnp.min, ReduceOp.Max: jnp.max, ReduceOp.Product: jnp.prod}


def register() -> None:
    ad.primitive_jvps[collective_p] = _push_forward
    ad.primitive_transposes[collective_p] = _transpose
    batching.primitive_batchers[collective_p] = _batch


def _push_forward(
    arrays: Sequence[Any], tangents: Sequence[Any], *, plan: Plan, splits: tuple[int, ...]
) -> tuple[list[Any], list[Any]]:
    if plan.instruction.op == ReduceOp.Adasum:
        raise NotImplementedError("Adasum has no derivative. Apply it to the gradients, or use jax.lax.stop_gradient.")
    results = bind(plan, arrays, splits)
    action, names = plan.instruction.action, plan.instruction.names
    # By dtype, not by which tangents are zero, as that may differ between ranks.
    chosen = [index for index, x in enumerate(arrays) if jnp.issubdtype(x.dtype, jnp.inexact)]
    sent = [ad.instantiate_zeros(tangents[index]) for index in chosen]
    linear = plan.with_instruction(action, names=names and tuple(names[index] for index in chosen))
    if action in WITH_COUNTS:
        counts = plan.counts if isinstance(results[-1], jax.core.Tracer) else _read_counts(results[-1], len(arrays))
        linear = linear._replace(counts=counts and tuple(counts[index] for index in chosen))
    elif plan.instruction.op in _STACKED:
        sent = _own_shares(linear, [arrays[index] for index in chosen], sent)
        linear = linear.with_instruction(action, op=ReduceOp.Sum, prescale=1.0)
    found = dict(zip(chosen, bind(linear, sent, splits), strict=False))
    return results, [found.get(i, ad.Zero(jax.typeof(x).to_tangent_aval())) for i, x in enumerate(results)]


def _read_counts(table: Any, arrays: int) -> tuple[tuple[int, ...], ...]:
    return tuple(map(tuple, np.broadcast_to(table, (arrays, table.shape[-1])).tolist()))


def _own_shares(plan: Plan, arrays: list[Any], tangents: list[Any]) -> list[Any]:
    """Repeats the reduction on all ranks' inputs, so that ties and zeros are treated as JAX treats them."""

    def in_own_row(x: Any) -> Any:
        return jnp.zeros((plan.size, *x.shape), x.dtype).at[plan.me].set(x)

    def reduce(stack: Any) -> Any:
        return _STACKED[plan.instruction.op](stack * plan.instruction.prescale, axis=0)

    # A sum and no allgather, whose gradient's scale would spoil a second derivative.
    summing = plan.with_instruction(Action.ALLREDUCE, op=ReduceOp.Sum, prescale=1.0, postscale=1.0).pinned()
    stacks = bind(summing, [in_own_row(x) for x in arrays])
    return [jax.jvp(reduce, (stack,), (in_own_row(t),))[1] for stack, t in zip(stacks, tangents, strict=True)]


def _transpose(cotangents: Sequence[Any], *arrays: Any, plan: Plan, splits: tuple[int, ...]) -> list[Any]:
    instruction = plan.instruction
    grads = [ad.instantiate_zeros(cotangent) for cotangent in cotangents[: len(arrays)]]
    shapes = [x.aval.shape if ad.is_undefined_primal(x) else x.shape for x in arrays]
    averaging = plan.with_instruction(Action.ALLREDUCE, op=ReduceOp.Average, root=0).pinned()
    if instruction.action is Action.ALLREDUCE:
        found = bind(plan, grads)
    elif instruction.action is Action.BROADCAST:
        is_root = instruction.process_set().ranks[plan.me] == instruction.root
        # Not zeros_like: a second derivative must reach the allreduce on every rank.
        found = [jnp.where(is_root, mean, 0) for mean in bind(averaging, grads)]
    elif instruction.action is Action.ALLGATHER:
        starts = [sum(plan.rows_received(index, shape[0])[: plan.me]) for index, shape in enumerate(shapes)]
        means = bind(averaging, grads)
        found = [mean[start : start + shape[0]] for mean, start, shape in zip(means, starts, shapes, strict=True)]
    elif instruction.action is Action.REDUCESCATTER:
        found = _gather_shares(plan, grads, shapes)
    else:
        found = _send_back(plan, grads, shapes[0][0], splits)
    return [grad if ad.is_undefined_primal(x) else None for grad, x in zip(found, arrays, strict=True)]


def _gather_shares(plan: Plan, grads: list[Any], shapes: list[tuple[int, ...]]) -> list[Any]:
    """The shares may differ by a row, which a compiled allgather cannot take, so the short ones are padded."""
    instruction = plan.instruction
    factor = instruction.prescale * instruction.postscale * (1 if instruction.op == ReduceOp.Average else plan.size)
    padded = [_pad(grad * factor, -(-shape[0] // plan.size)) for grad, shape in zip(grads, shapes, strict=True)]
    gathering = plan.with_instruction(Action.ALLGATHER, op=ReduceOp.Sum, prescale=1.0, postscale=1.0).pinned()
    found = []
    for whole, (rows, *_) in zip(bind(gathering, padded)[:-1], shapes, strict=True):
        short, longer = divmod(rows, plan.size)
        padding = np.arange(longer, plan.size) * (short + 1) + short
        found.append(jnp.delete(whole, padding, axis=0) if longer else whole)
    return found


def _send_back(plan: Plan, grads: list[Any], rows: int, splits: tuple[int, ...]) -> list[Any]:
    sent = splits or (rows // plan.size,) * plan.size
    received = tuple(plan.rows_received(0, rows))
    back = plan._replace(counts=(sent,) * len(grads))
    # Rows beyond the splits were not sent.
    return [_pad(grad, rows) for grad in bind(back, grads, received if len(set(received)) > 1 else ())[:-1]]


def _pad(x: Any, rows: int) -> Any:
    return x if len(x) == rows else jnp.pad(x, [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1))


def _batch(
    arrays: Sequence[Any], axes: Sequence[int | None], *, plan: Plan, splits: tuple[int, ...]
) -> tuple[list[Any], list[int | None]]:
    if plan.instruction.op == ReduceOp.Adasum:
        raise NotImplementedError("Under vmap, Adasum would take the whole batch for one tensor. Use jax.lax.map.")
    # The same axis on every rank, and behind the rows where those matter.
    place = 0 if plan.instruction.action in (Action.ALLREDUCE, Action.BROADCAST) else 1
    moved = [x if axis is None else jnp.moveaxis(x, axis, place) for x, axis in zip(arrays, axes, strict=True)]
    results = bind(plan, moved, splits)
    return results, [None if axis is None else place for axis in axes] + [None] * (len(results) - len(axes))
