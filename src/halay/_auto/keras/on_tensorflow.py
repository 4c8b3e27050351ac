"""Brings the calls of Keras's layers to `halay._auto.tensorflow`, for which `fit` is a tape loop like any other."""

import functools
from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from halay._auto import tensorflow as auto_tensorflow
from halay._auto.keras import _compat
from halay._auto.patching import wrap
from halay._auto.tensorflow import intercept, split
from halay._auto.tensorflow._compat import as_tf_variable
from halay._auto.tensorflow.calls import Call
from halay._auto.tensorflow.state import NotYet, state
from halay._config import Mode
from halay._keras._compat import layers_of


class LayerCall(Call):
    def __init__(self, flavour: _compat.Keras3 | _compat.Keras2, *args: Any) -> None:
        self._flavour = flavour
        self.library_attributes = flavour.attributes
        super().__init__(*args)

    @property
    def name(self) -> str:
        return f"{type(self.model).__name__} '{self.model.name}'"

    @functools.cached_property
    def _layers(self) -> list[Any]:
        return layers_of(self.model)

    def members(self) -> list[Any]:
        return self._layers

    def weights(self) -> list[Any]:
        is_lazy = not self.model.built and isinstance(self._flavour, _compat.Keras2)  # Its `weights` would raise.
        return [] if is_lazy else [each for each in map(as_tf_variable, self.model.weights) if each is not None]

    def mode(self) -> Hashable:
        return super().mode(), self._flavour.inherited(), tuple(layer.trainable for layer in self._layers)

    def mask_of(self, tensor: Any) -> Any:
        return self._flavour.mask_of(tensor) if isinstance(tensor, tf.Tensor) else None

    def set_mask(self, tensor: Any, mask: Any) -> None:
        self._flavour.set_mask(tensor, mask)

    def loss_lists(self) -> list[list[Any]]:
        return [self._flavour.losses_of(layer) for layer in self._layers]

    def surroundings(self) -> _compat.Surroundings:
        return self._flavour.surroundings()


def install(keras: Any, mode: Mode) -> None:
    auto_tensorflow.install(mode)
    flavour = _compat.flavour_of(keras)
    wrap(flavour.call_slot, functools.partial(_call, flavour))
    wrap(flavour.build_slot, _build)
    if isinstance(flavour, _compat.Keras3):
        wrap(flavour.moments_slot, _moments)


def _call(flavour: Any, original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not split.is_wanted() or not isinstance(layer, flavour.keras.layers.Layer):
        return original(layer, *args, **kwargs)
    if flavour.is_symbolic(tf.nest.flatten((args, kwargs))):
        with state.having(is_plain=True, why_plain="", survey=None):
            return original(layer, *args, **kwargs)
    return split.dispatch(LayerCall(flavour, layer, functools.partial(original, layer), args, kwargs), layer.built)


def _build(original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A layer that a check built would take the check's batch size, and random numbers that are the script's."""
    current: Any = state.current
    if not layer.built and current is not None and current.is_dry and not current.may_build:
        raise NotYet
    return original(layer, *args, **kwargs)


def _moments(original: Any, layer: Any, inputs: Any, mask: Any) -> Any:
    if state.current is None:
        return original(layer, inputs, mask)
    with state.having(current=None), state.plain():
        mean, variance = original(layer, inputs, mask)
    if mask is None:
        weight = tf.size(inputs, tf.int64) // tf.size(mean, tf.int64)
    else:
        weight = tf.math.count_nonzero(tf.broadcast_to(mask, tf.shape(inputs)[:-1]))
    return intercept.of_whole_batch(mean, variance, weight)
