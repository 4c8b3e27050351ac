"""The one JAX primitive behind all collectives: its shapes, and how it runs eagerly and compiled."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from halay._api.devices import say_staged
from halay._graphs import xla
from halay._graphs.instruction import Action, Instruction
from halay._request import divide_rows
from halay.jax import _compat, _device, _host
from halay.jax._order import effect, synchronize

# These give one more result, as `Action` describes: the rows that came from each member.
WITH_COUNTS = (Action.ALLGATHER, Action.ALLTOALL)


class Plan(NamedTuple):
    instruction: Instruction
    # This rank's position in the process set, and the set's size.
    me: int
    size: int
    # For each array, the rows from each member, where an eager call has shown them. Otherwise all give as many.
    counts: tuple[tuple[int, ...], ...] | None = None

    def with_instruction(self, action: Action, **changes: Any) -> "Plan":
        return Plan(self.instruction._replace(action=action, **changes), self.me, self.size)

    def pinned(self) -> "Plan":
        """For a collective amid code that uses `me` or `size`, so that it raises once those are out of date."""
        return self._replace(instruction=self.instruction._replace(place=(self.me, self.size)))

    def rows_received(self, index: int, rows: int) -> Sequence[int]:
        if self.counts is not None:
            return self.counts[index]
        return [rows // self.size if self.instruction.action is Action.ALLTOALL else rows] * self.size


# The parameter `splits` is empty except in an uneven alltoall.
collective_p = Primitive("halay_collective")
collective_p.multiple_results = True


def bind(plan: Plan, arrays: Sequence[Any], splits: tuple[int, ...] = ()) -> list[Any]:
    return list(collective_p.bind(*arrays, plan=plan, splits=splits))


@collective_p.def_effectful_abstract_eval
def _describe(*arrays: Any, plan: Plan, splits: tuple[int, ...]) -> tuple[list[Any], set[Any]]:
    action = plan.instruction.action
    if splits and plan.counts is None:
        raise ValueError(
            "JAX needs the result's shape in advance, so alltoall cannot take splits under jit or in control flow. "
            "Call it eagerly, or pad the parts to one length."
        )
    results = []
    for index, x in enumerate(arrays):
        shape = x.shape
        if action is Action.REDUCESCATTER:
            shape = (divide_rows(shape[0], plan.size)[plan.me], *shape[1:])
        elif action in WITH_COUNTS:
            shape = (sum(plan.rows_received(index, shape[0])), *shape[1:])
        results.append(ShapedArray(shape, x.dtype))
    if action in WITH_COUNTS:
        results.append(ShapedArray((len(arrays), plan.size) if action is Action.ALLGATHER else (plan.size,), np.int32))
    return results, {effect}


@collective_p.def_impl
def _run_eagerly(*arrays: Any, plan: Plan, splits: tuple[int, ...]) -> list[Any]:
    synchronize()

    def run(instruction: Instruction, *operands: Any) -> list[Any]:
        return _host.run(instruction, operands, has_fixed_shapes=False)

    if _device.serves_arrays(arrays):
        results = _call(_device.run_eagerly, jnp, plan.instruction, arrays, splits)
    else:
        results = _call(run, np, plan.instruction, [np.asarray(x, order="C") for x in arrays], splits)
    places = [x.sharding if isinstance(x, jax.Array) and x.committed else None for x in arrays]
    return list(jax.device_put(results, places + [None] * (len(results) - len(places))))


def _call(
    run: Callable[..., Any], xp: Any, instruction: Instruction, arrays: Sequence[Any], splits: tuple[int, ...]
) -> list[Any]:
    """An alltoall carries one tensor, so several arrays travel side by side as rows of bytes."""
    if instruction.action is not Action.ALLTOALL:
        return list(run(instruction, *arrays))
    counts = np.array(splits, np.int32)
    if len(arrays) == 1:
        return list(run(instruction, arrays[0], counts))
    columns = [x.reshape(len(x), math.prod(x.shape[1:])).view(np.uint8) for x in arrays]
    # The bytes would hide a difference between the ranks' trees, so the tensor's name spells the tree out.
    spelt = ", ".join(
        f"{name}: {x.dtype}{list(x.shape[1:])}" for name, x in zip(instruction.names, arrays, strict=True)
    )
    rows, received = run(instruction._replace(names=(spelt,)), xp.concatenate(columns, axis=1), counts)
    parts = xp.split(rows, list(itertools.accumulate(column.shape[1] for column in columns[:-1])), axis=1)
    return [
        *(part.copy().view(x.dtype).reshape(len(rows), *x.shape[1:]) for part, x in zip(parts, arrays, strict=True)),
        received,
    ]


# What `collective_p` becomes when it is compiled: exactly one instruction, with its operands and results.
instruction_p = Primitive("halay_instruction")
instruction_p.multiple_results = True
instruction_p.def_effectful_abstract_eval(lambda *_, instruction, results: (results, {effect}))


def _lower(ctx: Any, *operands: Any, plan: Plan, splits: tuple[int, ...]) -> Any:
    def run(instruction: Instruction, *arrays: Any) -> Any:
        tensors = arrays[:1] if instruction.action is Action.ALLTOALL else arrays
        results, _ = _describe(*tensors, plan=plan, splits=splits)
        return instruction_p.bind(*arrays, instruction=instruction, results=tuple(results))

    return mlir.lower_fun(lambda *arrays: _call(run, jnp, plan.instruction, arrays, splits))(ctx, *operands)


def lower_to_handler(ctx: Any, *operands: Any, instruction: Instruction, results: object) -> list[Any]:
    return _compat.emit_custom_call(ctx, effect, xla.TARGET, operands, instruction=instruction.encode().decode())


def lower_to_callback(ctx: Any, *operands: Any, instruction: Instruction, results: object) -> list[Any]:
    run = functools.partial(_host.run, instruction, has_fixed_shapes=True)
    return _compat.emit_callback(ctx, effect, lambda *arrays: run(arrays), operands)


def lower_for(platform: str, otherwise: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    """The rule that leaves the arrays on their device, if a back end can carry them."""

    def lower(ctx: Any, *operands: Any, instruction: Instruction, results: object) -> list[Any]:
        if operands and _device.serves(platform, (x.dtype for x in ctx.avals_in)):
            run = functools.partial(_device.run_compiled, instruction)
            return _compat.emit_buffer_callback(ctx, effect, run, operands)
        return otherwise(ctx, *operands, instruction=instruction, results=results)

    return lower


def _lower_elsewhere(ctx: Any, *operands: Any, instruction: Instruction, results: object) -> list[Any]:
    say_staged(jax.default_backend(), "Halay has no back end for them under JAX.")
    return lower_to_callback(ctx, *operands, instruction=instruction, results=results)


jax.ffi.register_ffi_target(xla.TARGET, xla.handler, platform="cpu")
mlir.register_lowering(collective_p, _lower)
mlir.register_lowering(instruction_p, lower_for("cpu", lower_to_handler), platform="cpu")
mlir.register_lowering(instruction_p, lower_for("cuda", lower_to_callback), platform="cuda")
mlir.register_lowering(instruction_p, _lower_elsewhere)
