"""The ways in which a function with collectives can run."""

import contextlib

import jax
import numpy as np
import pytest
from jax.interpreters import mlir

from halay.jax import _primitive


def eager(function):
    return function


def staged(function):
    """Compiled as for an accelerator without a back end, where arrays pass through a callback on the host."""

    def call(*arguments):
        with _through_the_host():
            compiled = jax.jit(lambda *xs: function(*xs)).lower(*arguments)
            assert "callback" in compiled.as_text()
            return compiled.compile()(*arguments)

    return call


@contextlib.contextmanager
def _through_the_host():
    mlir.register_lowering(_primitive.instruction_p, _primitive.lower_to_callback, platform="cpu")
    try:
        yield
    finally:
        usual = _primitive.lower_for("cpu", _primitive.lower_to_handler)
        mlir.register_lowering(_primitive.instruction_p, usual, platform="cpu")


def jit(function):
    return jax.jit(function)


every_mode = pytest.mark.parametrize("mode", [eager, jit, staged])


def values(rank, *shape, dtype=np.float32):
    return np.random.default_rng([rank, *shape]).uniform(1, 4, shape).astype(dtype)


def assert_trees_close(actual, expected, tolerance=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for found, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(found) == np.shape(wanted)
        np.testing.assert_allclose(np.asarray(found, complex), np.asarray(wanted, complex), tolerance, tolerance)
