"""Every use of JAX's private API. tests/jax/test_compat.py pins each."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from halay._importing import require

require("jax", "halay.jax")

import jax
import numpy as np
from jax._src import callback, core, dispatch, effects, ffi
from jax._src.interpreters import mlir
from jax._src.lax import lax


def declare_ordered(effect_type: type[Any]) -> None:
    """JAX then passes a token from each use of the effect to the next, within and between computations."""
    for allowed in (
        effects.ordered_effects,
        effects.lowerable_effects,
        effects.control_flow_allowed_effects,
        effects.custom_derivatives_allowed_effects,
        effects.remat_allowed_effects,
    ):
        allowed.add_type(effect_type)


def emit_custom_call(ctx: Any, effect: Any, target: str, operands: Sequence[Any], **attributes: Any) -> list[Any]:
    """The effect's token is the call's last operand and last result."""
    with_token = ctx.replace(
        avals_in=[*ctx.avals_in, core.abstract_token], avals_out=[*ctx.avals_out, core.abstract_token]
    )
    lower = ffi.ffi_lowering(target, has_side_effect=True)
    *results, token = lower(with_token, *operands, ctx.tokens_in.get(effect), **attributes)
    _pass_on(ctx, effect, token)
    return results


def emit_callback(ctx: Any, effect: Any, function: Callable[..., Any], operands: Sequence[Any]) -> list[Any]:
    """`function` takes and returns NumPy arrays."""
    results, token, _ = callback.emit_python_callback(
        ctx, function, ctx.tokens_in.get(effect), list(operands), ctx.avals_in, ctx.avals_out, has_side_effect=True
    )
    _pass_on(ctx, effect, token)
    return list(results)


def emit_buffer_callback(ctx: Any, effect: Any, function: Callable[..., None], operands: Sequence[Any]) -> list[Any]:
    """As `jax.experimental.buffer_callback`, which takes no token and so keeps no order.

    `function` gets XLA's stream, or None on the CPU, and the buffers of the operands and of the results.
    """
    is_cpu, count = tuple(ctx.platforms or ctx.module_context.platforms) == ("cpu",), len(operands)

    def call(context: Any, *buffers: Any) -> tuple[()]:
        function(None if is_cpu else context.stream, buffers[:count], buffers[count + 1 : -1])
        return ()

    ctx.module_context.add_host_callback(call)
    index = np.uint64(len(ctx.module_context.host_callbacks) - 1)
    target = f"xla_buffer_python_{'cpu' if is_cpu else 'gpu'}_callback"
    return emit_custom_call(ctx, effect, target, operands, index=index)


def _pass_on(ctx: Any, effect: Any, token: Any) -> None:
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({effect: token})))


def weakly_typed(array: Any) -> Any:
    """The same values, which adapt to the dtype of the other operand as a Python number does."""
    return lax._convert_element_type(array, array.dtype, weak_type=True)


def wait_for(effect: Any) -> None:
    """Wait for this thread's computations with the effect. If one failed, raise its error, and only this once."""
    tokens = dispatch.runtime_tokens
    if effect not in tokens.current_tokens:
        return
    try:
        tokens.current_tokens[effect].block_until_ready()
    except jax.errors.JaxRuntimeError:
        # A failed computation spoils all its tokens, and a spoilt token fails every computation that takes it.
        for token in (*tokens.current_tokens.values(), *tokens.output_runtime_tokens.values()):
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                token.block_until_ready()
        tokens.clear()
        raise
    del tokens.current_tokens[effect]
