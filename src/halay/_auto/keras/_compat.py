"""Every use of the private API of Keras 3 and tf_keras under `--auto`. tests/auto/keras/test_compat.py pins each."""

import contextlib
import copy
import functools
import importlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from halay._importing import require

Surroundings = Callable[[], contextlib.AbstractContextManager[Any]]


class Keras3:
    # Keras's own records on a layer.
    attributes = frozenset({"_losses", "_loss_ids", "_called", "built", "_build_shapes_dict", "_lock", "_path"})
    _SCOPES = ("current_call_ctx", "autocast_scope")

    def __init__(self, keras: Any) -> None:
        require("keras", "Distributing a plain script")
        self.keras = keras
        self._globals = importlib.import_module("keras.src.backend.common.global_state")
        self._masking = importlib.import_module("keras.src.backend.common.masking")
        # A layer comes here when it is built, and has its inputs converted and its masks and `training` filled in.
        self.call_slot = (keras.Operation, "__call__")
        self.build_slot = (keras.Layer, "_maybe_build")
        self.moments_slot = (keras.layers.BatchNormalization, "_moments")
        # On JAX it takes a step, which is a function of the state and a batch, and compiles it.
        self.jax_step_slot = (keras.Model, "_make_function")
        # The back end's own, which the layers call.
        self.random = importlib.import_module("keras.src.backend").random

    def is_symbolic(self, leaves: list[Any]) -> bool:
        """Whether the call only finds shapes, or keeps its state outside the variables."""
        if any(self._globals.get_global_attribute(name) for name in ("symbolic_scope", "stateless_scope")):
            return True
        return any(isinstance(leaf, self.keras.KerasTensor) for leaf in leaves)

    def takes_training(self, model: Any) -> bool:
        return bool(model._call_has_training_arg)

    def mask_of(self, tensor: Any) -> Any:
        return self._masking.get_keras_mask(tensor)

    def set_mask(self, tensor: Any, mask: Any) -> None:
        self._masking.set_keras_mask(tensor, mask)

    def losses_of(self, layer: Any) -> list[Any]:
        losses: list[Any] = layer._losses
        return losses

    def inherited(self) -> Hashable:
        """What a call takes from the one around it, such as `training`."""
        context = self._globals.get_global_attribute("current_call_ctx")
        return tuple(item for item in vars(context).items() if isinstance(item[1], bool | str)) if context else ()

    def surroundings(self) -> Surroundings:
        scopes = {name: copy.copy(self._globals.get_global_attribute(name)) for name in self._SCOPES}

        @contextlib.contextmanager
        def enter() -> Iterator[None]:
            before = {name: self._globals.get_global_attribute(name) for name in scopes}
            for name, scope in scopes.items():
                self._globals.set_global_attribute(name, copy.copy(scope))
            try:
                yield
            finally:
                for name, scope in before.items():
                    self._globals.set_global_attribute(name, scope)

        return enter


class Keras2:
    attributes = frozenset({"_thread_local", "built", "_saved_model_inputs_spec", "_saved_model_args_spec"}) | {
        "_build_input_shape",
        "_auto_track_sub_layers",
        "_metrics",
    }

    def __init__(self, keras: Any) -> None:
        self.keras = keras
        self._utils = importlib.import_module("tf_keras.src.engine.base_layer_utils")
        self.call_slot = (keras.layers.Layer, "__call__")
        self.build_slot = (keras.layers.Layer, "_maybe_build")

    def is_symbolic(self, leaves: list[Any]) -> bool:
        context = self._utils.call_context()
        return bool(context.saving or context.build_graph) or any("KerasTensor" in type(x).__name__ for x in leaves)

    def mask_of(self, tensor: Any) -> Any:
        return getattr(tensor, "_keras_mask", None)

    def set_mask(self, tensor: Any, mask: Any) -> None:
        tensor._keras_mask = mask

    def losses_of(self, layer: Any) -> list[Any]:
        losses: list[Any] = layer._eager_losses
        return losses

    def inherited(self) -> Hashable:
        items = self._utils.call_context().call_context_args.items()
        return tuple(item for item in items if isinstance(item[1], bool | str))

    def surroundings(self) -> Surroundings:
        context = self._utils.call_context()
        if not context.in_call:
            return contextlib.nullcontext
        outer = (context.layer, None, False, dict(context.call_context_args))
        return lambda: self._utils.call_context().enter(*outer)


@functools.cache
def flavour_of(keras: Any) -> Keras3 | Keras2:
    return Keras2(keras) if keras.__name__ == "tf_keras" else Keras3(keras)
