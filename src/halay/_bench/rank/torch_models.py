"""The models on which training is measured. Each is hard on communication in its own way."""

from collections.abc import Callable

from torch import nn

from halay._bench.rank.blocks import CLASSES


def _conv() -> nn.Module:
    """The classic MNIST network, 21,840 weights: a short step, in which any fixed cost shows."""
    return nn.Sequential(
        nn.Conv2d(1, 10, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(10, 20, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(320, 50),
        nn.ReLU(),
        nn.Linear(50, CLASSES),
    )


def _wide() -> nn.Module:
    """5.8 million weights in six tensors: a test of bandwidth."""
    return nn.Sequential(nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, CLASSES))


def _deep() -> nn.Module:
    """About 200 small tensors: a test of the cost for each tensor."""
    blocks = (nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128), nn.ReLU()) for _ in range(50))
    return nn.Sequential(*blocks, nn.Linear(128, CLASSES))


# Each model's constructor, and the shape of one of its inputs.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "conv": (_conv, (1, 28, 28)),
    "wide": (_wide, (784,)),
    "deep": (_deep, (128,)),
}
