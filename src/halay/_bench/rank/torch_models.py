"""The models on which training is measured. Each is hard on communication in its own way."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from halay._bench.rank.blocks import BATCH_SIZE, CLASSES, LEARNING_RATE

Batch = tuple[Tensor, Tensor]
_WORDS, _SEQUENCES, _LENGTH, _WIDTH = 1000, 8, 64, 128
# Adam's steps don't shrink with the gradient, so it needs a lower rate not to learn its one batch by heart.
_ADAM_RATE = 1e-5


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


class _Embedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(_WORDS, _WIDTH), nn.Embedding(_LENGTH, _WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        embedded: Tensor = self.words(tokens) + self.places(torch.arange(_LENGTH))
        return embedded


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
        self._mask = nn.Transformer.generate_square_subsequent_mask(_LENGTH)

    def forward(self, states: Tensor) -> Tensor:
        attended: Tensor = self.layer(states, self._mask, is_causal=True)
        return attended


def _transformer() -> nn.Module:
    """A small language model: tensors of mixed sizes, and an optimizer whose step takes time."""
    blocks = (_Block() for _ in range(4))
    return nn.Sequential(_Embedding(), *blocks, nn.Flatten(0, 1), nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _WORDS))


def _samples(shape: tuple[int, ...], generator: torch.Generator) -> Batch:
    inputs = torch.randn(BATCH_SIZE, *shape, generator=generator)
    return inputs, torch.randint(CLASSES, (BATCH_SIZE,), generator=generator)


def _text(generator: torch.Generator) -> Batch:
    tokens = torch.randint(_WORDS, (_SEQUENCES, _LENGTH + 1), generator=generator)
    return tokens[:, :-1].contiguous(), tokens[:, 1:].flatten()


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=_ADAM_RATE)


class Model(NamedTuple):
    build: Callable[[], nn.Module]
    draw_batch: Callable[[torch.Generator], Batch]
    optimizer: Callable[[nn.Module], torch.optim.Optimizer] = sgd

    def batch_of(self, rank: int) -> Batch:
        return self.draw_batch(torch.Generator().manual_seed(rank))


MODELS = {
    "conv": Model(_conv, partial(_samples, (1, 28, 28))),
    "wide": Model(_wide, partial(_samples, (784,))),
    "deep": Model(_deep, partial(_samples, (128,))),
    "transformer": Model(_transformer, _text, _adamw),
}
