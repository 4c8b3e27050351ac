"""Makes Keras save a model once. Its callbacks save through these calls too."""

import functools
from typing import Any

from halay._auto.effects import write_at
from halay._auto.patching import wrap


def install(keras: Any) -> None:
    slots = [(keras.Model, name) for name in ("save", "save_weights", "export")]
    slots += [(keras.saving, "save_model"), (keras.saving, "save_weights"), (keras.models, "save_model")]
    for owner, name in slots:
        if hasattr(owner, name):
            wrap((owner, name), functools.partial(write_at, f"Keras's {name}", "filepath", 1))
