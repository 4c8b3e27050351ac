"""The models of `torch_models`, weight for weight. `layers` is Keras 3's module or that of tf_keras."""

from collections.abc import Callable
from typing import Any

from halay._bench.rank.blocks import CLASSES


def _conv(layers: Any) -> list[Any]:
    blocks = ((layers.Conv2D(filters, 5), layers.MaxPooling2D(2), layers.ReLU()) for filters in (10, 20))
    convolutions = [layer for block in blocks for layer in block]
    return [*convolutions, layers.Flatten(), layers.Dense(50, "relu"), layers.Dense(CLASSES)]


def _wide(layers: Any) -> list[Any]:
    return [layers.Dense(2048, "relu"), layers.Dense(2048, "relu"), layers.Dense(CLASSES)]


def _deep(layers: Any) -> list[Any]:
    blocks = ((layers.Dense(128), layers.LayerNormalization(), layers.ReLU()) for _ in range(50))
    return [*(layer for block in blocks for layer in block), layers.Dense(CLASSES)]


# Each model's layers, and the shape of one of its inputs.
MODELS: dict[str, tuple[Callable[[Any], list[Any]], tuple[int, ...]]] = {
    "conv": (_conv, (28, 28, 1)),
    "wide": (_wide, (784,)),
    "deep": (_deep, (128,)),
}


def build(keras: Any, model: str) -> Any:
    """Every call, on every rank, gives the same weights."""
    layers, input_shape = MODELS[model]
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input(input_shape), *layers(keras.layers)])
