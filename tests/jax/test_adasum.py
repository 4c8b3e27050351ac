"""Adasum under JAX's transformations."""

import jax
import numpy as np
import pytest

import halay.jax as hvd
from tests.adasum.paper import expected, values

pytestmark = pytest.mark.ranks(2)


def combine(tree):
    return hvd.allreduce(tree, op=hvd.Adasum)


def test_each_leaf_is_combined_by_itself():
    for function in (combine, jax.jit(combine)):
        found = function({"a": values(hvd.rank()), "b": values(hvd.rank(), (7,))})
        np.testing.assert_allclose(found["a"], expected([0, 1]), atol=1e-5)
        np.testing.assert_allclose(found["b"], expected([0, 1], (7,)), atol=1e-5)


def test_transformations_that_would_be_wrong_are_refused():
    x = values(hvd.rank())
    with pytest.raises(NotImplementedError, match="no derivative"):
        jax.grad(lambda x: combine(x).sum())(x)
    with pytest.raises(NotImplementedError, match=r"lax\.map"):
        jax.vmap(combine)(x)
    np.testing.assert_allclose(jax.lax.map(combine, x)[0], combine(x[0]))
