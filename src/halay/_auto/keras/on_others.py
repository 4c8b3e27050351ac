"""Keras 3 on the back ends where its models are not split."""

from typing import Any

from halay._auto.lockstep import lockstep
from halay._auto.patching import wrap
from halay._config import Mode


def install(keras: Any, mode: Mode) -> None:
    def add_weight(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if lockstep.can_meet and lockstep.meet("a Keras model") is not None:
            lockstep.disband(
                f"Keras models are not split on the {keras.backend.backend()} back end. KERAS_BACKEND=tensorflow "
                "would use all ranks"
            )
        return original(*args, **kwargs)

    wrap((keras.Layer, "add_weight"), add_weight)
