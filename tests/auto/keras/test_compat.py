"""Pins the private API that `halay._auto.keras._compat` uses."""

import concurrent.futures
import inspect

import numpy as np
import pytest

keras = pytest.importorskip("keras")

from halay._auto.keras import _compat  # noqa: E402
from halay._keras._compat import layers_of  # noqa: E402


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_what_a_call_inherits_and_leaves_behind(package):
    keras = pytest.importorskip(package)
    flavour, seen = _compat.flavour_of(keras), {}

    class Inner(keras.layers.Layer):
        def call(self, x):
            surroundings = flavour.surroundings()

            def elsewhere():
                with surroundings():
                    return flavour.inherited()

            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                seen.update(inherited=thread.submit(elsewhere).result(), is_symbolic=flavour.is_symbolic([x]))
            seen.update(mask=flavour.mask_of(x))
            self.add_loss(x[0, 0, 0])
            return x

    class Outer(keras.Model):
        def __init__(self):
            super().__init__()
            self.embedding, self.inner = keras.layers.Embedding(3, 2, mask_zero=True), Inner()

        def call(self, x, training=None):
            return self.inner(self.embedding(x))

    model = Outer()
    output = model(np.array([[1, 0]]), training=True)
    assert ("training", True) in seen["inherited"]
    assert not seen["is_symbolic"]
    assert flavour.is_symbolic([keras.Input((2,))])
    assert np.asarray(seen["mask"]).tolist() == [[True, False]]
    assert [len(flavour.losses_of(layer)) for layer in layers_of(model)] == [0, 0, 1]
    flavour.set_mask(output, seen["mask"])
    assert flavour.mask_of(output) is seen["mask"]
    assert all(callable(getattr(*slot)) for slot in (flavour.call_slot, flavour.build_slot))


def test_the_slots_of_keras_3():
    flavour = _compat.Keras3(keras)
    assert list(inspect.signature(getattr(*flavour.moments_slot)).parameters) == ["self", "inputs", "mask"]
    assert list(inspect.signature(flavour.random.dropout).parameters) == ["inputs", "rate", "noise_shape", "seed"]
    assert list(inspect.signature(getattr(*flavour.jax_step_slot)).parameters)[:2] == ["self", "step_function"]
    assert flavour.takes_training(keras.Sequential())
