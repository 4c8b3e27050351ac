"""Pins what halay.jax._compat relies on, with an effect and primitives of the test's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Effect, Primitive
from jax.interpreters import mlir

from halay.jax import _compat


class Probe(Effect):
    pass


_compat.declare_ordered(Probe)


def primitive(effect, emit):
    probe = Primitive("probe")
    probe.multiple_results = True
    probe.def_effectful_abstract_eval(lambda x: ([x], {effect}))
    mlir.register_lowering(probe, emit)
    return lambda x: probe.bind(x)[0]


def test_a_custom_call_takes_and_gives_the_token_last():
    effect = Probe()
    call = primitive(effect, lambda ctx, x: _compat.emit_custom_call(ctx, effect, "probe", [x], instruction="text"))
    text = jax.jit(call).lower(1.0).as_text()
    assert "(tensor<f32>, !stablehlo.token) -> (tensor<f32>, !stablehlo.token)" in text
    assert 'instruction = "text"' in text and "has_side_effect = true" in text


def test_callbacks_run_in_order_wherever_the_effect_is_allowed():
    effect, seen = Probe(), []

    def note(x):
        seen.append(float(x))
        return [x]

    call = primitive(effect, lambda ctx, x: _compat.emit_callback(ctx, effect, note, [x]))

    @jax.jit
    def run(x):
        jax.lax.scan(lambda _, y: (None, call(y)), None, jnp.arange(2.0))
        jax.checkpoint(call)(x)
        call(x + 1)

    run(2.0)
    _compat.wait_for(effect)
    assert seen == [0, 1, 2, 3]


def test_a_buffer_callback_gets_the_operands_and_results_but_not_the_tokens():
    effect = Probe()

    def double(stream, operands, results):
        (operand,), (result,) = operands, results
        np.asarray(result)[...] = 2 * np.asarray(operand)

    call = primitive(effect, lambda ctx, x: _compat.emit_buffer_callback(ctx, effect, double, [x]))
    assert jax.jit(lambda x: call(call(x)))(jnp.arange(3.0)).tolist() == [0, 4, 8]


def test_a_spoilt_token_raises_once():
    effect = Probe()

    def check(x):
        if x < 0:
            raise ValueError("negative")
        return [x]

    run = jax.jit(primitive(effect, lambda ctx, x: _compat.emit_callback(ctx, effect, check, [x])))
    # An input that is not ready makes JAX defer the computation, and so its error.
    late = jax.jit(lambda x: jax.lax.fori_loop(0, 20, lambda _, m: m @ m, jnp.eye(500))[0, 0] * x)
    run(late(1.0))
    with pytest.raises(jax.errors.JaxRuntimeError, match="negative"):
        run(late(-1.0))
        _compat.wait_for(effect)
    assert run(1.0) == 1
    jax.effects_barrier()
