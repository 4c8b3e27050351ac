"""TensorFlow beneath `tf.keras`, which is Keras 3 or tf_keras."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import halay.tensorflow
from halay._api.gradient_options import Reduction
from halay._graphs.resizing import may_be_needed
from halay._importing import require
from halay._keras._compat import tf_keras_initialize_later
from halay._keras.backend import Backend
from halay._keras.distribution import Options
from halay._keras.variables import is_built
from halay.tensorflow._compat import is_compiling
from halay.tensorflow._gradients import GradientReducer
from halay.tensorflow.keras import _tf_keras_optimizer

__all__ = ["IS_TF_KERAS", "backend", "keras"]


class _Reducer(GradientReducer):
    def reduce(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        if is_compiling() and may_be_needed(self._reduction) and tf.config.get_visible_devices("GPU"):
            raise NotImplementedError(
                "Gradients cannot be reduced under XLA on a GPU, where Keras 3 turns XLA on by itself. "
                "Pass jit_compile=False to compile()."
            )
        return super().reduce(grads, variables)


class _TensorFlow(Backend):
    def reducer(self, reduction: Reduction, scales_local: bool) -> GradientReducer:
        return _Reducer(reduction, scales_local)

    def untraced(self, function: Callable[..., Any]) -> Any:
        return tf.autograph.experimental.do_not_convert(function)

    def tensor(self, value: Any) -> Any:
        return tf.convert_to_tensor(value)

    def broadcast_variables(self, variables: Sequence[Any], root_rank: int) -> None:
        if variables:
            self.result(self.collectives.broadcast_variables(variables, root_rank))

    def run_elastic(self, func: Callable[..., Any]) -> Callable[..., Any]:
        return halay.tensorflow.elastic.run(func)

    def when_built(self, model: Any, action: Callable[[], None]) -> None:
        """On TensorFlow the first step makes the variables. Tracing it makes them without taking the step."""
        if not tf.executing_eagerly():
            return action()
        is_ready = model.built if model.run_eagerly else is_built(model, self)
        if all(self.gather(is_ready)):
            return action()
        train = model.train_function

        def build_and_train(iterator: Any) -> Any:
            model.train_function = train
            # A step that cannot be traced either runs eagerly, or fails again below.
            with contextlib.suppress(Exception):
                tf.function(model.train_step).get_concrete_function(iterator.element_spec)
            action()
            return model.train_function(iterator)  # The action may have made a new one.

        model.train_function = build_and_train


class _TfKeras(_TensorFlow):
    @property
    def optimizer_types(self) -> tuple[type, ...]:
        return self.keras.optimizers.experimental.Optimizer, self.keras.optimizers.legacy.Optimizer

    def hook(self, plain: Any, options: Options) -> None:
        _tf_keras_optimizer.hook(plain, options)

    def is_in_session(self) -> bool:
        return not tf.compat.v1.executing_eagerly_outside_functions()

    def result(self, tensor: Any) -> Any:
        is_session = self.is_in_session() and not tf.inside_function()
        return tf.compat.v1.keras.backend.get_session().run(tensor) if is_session else tensor

    def read(self, value: Any) -> Any:
        return self.keras.backend.get_value(value)

    def write(self, variable: Any, value: Any) -> None:
        self.keras.backend.set_value(variable, value)

    def read_all(self, variables: Sequence[Any]) -> list[Any]:
        tf_keras_initialize_later(variables)  # Only the legacy optimizers see to that themselves.
        return list(map(np.array, self.keras.backend.batch_get_value(variables)))

    def write_all(self, variables: Sequence[Any], arrays: Sequence[Any]) -> None:
        self.keras.backend.batch_set_value(list(zip(variables, map(np.array, arrays), strict=True)))

    def forget_traces(self, models: Sequence[Any]) -> None:
        # In a session's graph a second step would have other names than a newcomer's first.
        if tf.compat.v1.executing_eagerly_outside_functions():
            super().forget_traces(models)

    def scale(self, variables: Sequence[Any], factor: float) -> None:
        if tf.executing_eagerly():
            return super().scale(variables, factor)
        # New ops with every batch would grow a session's graph.
        values = self.keras.backend.batch_get_value(variables)
        self.keras.backend.batch_set_value([(v, value * factor) for v, value in zip(variables, values, strict=True)])

    def broadcast_global_variables(self, root_rank: int) -> None:
        if tf.compat.v1.executing_eagerly_outside_functions():
            super().broadcast_global_variables(root_rank)
        self.result(self.collectives.broadcast_global_variables(root_rank))


IS_TF_KERAS = tf.keras.Model.__module__.startswith("tf_keras.")
if IS_TF_KERAS:
    import tf_keras as keras
else:
    keras = require("keras", "halay.tensorflow.keras")
    if keras.backend.backend() != "tensorflow":
        raise ImportError(
            f"halay.tensorflow.keras needs Keras's TensorFlow back end, not {keras.backend.backend()}. "
            "Import halay.keras, which serves them all."
        )

backend: Backend = (_TfKeras if IS_TF_KERAS else _TensorFlow)(keras, halay.tensorflow)
