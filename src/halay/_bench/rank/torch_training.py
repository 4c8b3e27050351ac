"""Times PyTorch's training steps on one rank, with a contestant's communication and without any."""

import copy
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from halay._bench.rank import WrongResult
from halay._bench.rank.backends import Backend
from halay._bench.rank.blocks import BATCH_SIZE, CLASSES, GRADIENT_TOLERANCE, LEARNING_RATE, AfterStep, Blocks
from halay._bench.rank.lockstep import Lockstep
from halay._bench.rank.torch_models import MODELS

Batch = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class _Trainer:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    after_backward: Callable[[], None]

    def step(self, batch: Batch) -> None:
        self.optimizer.zero_grad()
        _loss(self.model, batch).backward()
        self.after_backward()
        self.optimizer.step()


class TorchBlocks(Blocks):
    def __init__(self, model: str, backend: Backend, lockstep: Lockstep) -> None:
        super().__init__(backend.exchanges, lockstep)
        torch.set_num_threads(1)
        torch.manual_seed(0)
        build, input_shape = MODELS[model]
        plain = build()
        hooked = copy.deepcopy(plain)
        self._batch = _batch_of(backend.rank, input_shape)
        self._alone = _Trainer(plain, sgd(plain), lockstep.wait)
        self._together = _Trainer(
            *self._distribute(hooked, backend), (lambda: None) if backend.exchanges else lockstep.wait
        )
        # Contestants plan their buckets from the first step, so a later one may go another way.
        for _ in range(3):
            plain.load_state_dict({name: self._whole(weight) for name, weight in hooked.state_dict().items()})
            self._together.step(self._batch)
            if backend.exchanges:
                self._check_gradients([_batch_of(rank, input_shape) for rank in range(backend.size)])

    def _distribute(self, model: nn.Module, backend: Backend) -> tuple[nn.Module, torch.optim.Optimizer]:
        return backend.distribute(model, sgd(model))

    def _whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """All of a weight or a gradient of the hooked copy, of which a rank may hold only a part."""
        return tensor

    def _train(self, together: bool, steps: int, after_step: AfterStep) -> None:
        trainer = self._together if together else self._alone
        for done in range(1, steps + 1):
            trainer.step(self._batch)
            after_step(done)

    def _weights(self) -> Iterable[NDArray[Any]]:
        return (self._whole(weight.detach()).numpy() for weight in self._together.model.parameters())

    def _background_cpu_seconds(self) -> float:
        return time.process_time() - time.thread_time()

    def _check_gradients(self, batches: list[Batch]) -> None:
        """The last step's gradients must be those of one process on all the ranks' batches."""
        self._alone.optimizer.zero_grad()
        for batch in batches:
            (_loss(self._alone.model, batch) / len(batches)).backward()
        pairs = zip(self._alone.model.named_parameters(), self._together.model.parameters(), strict=True)
        for (name, plain), hooked in pairs:
            expected, actual = plain.grad, hooked.grad
            if (
                expected is None
                or actual is None
                or not (self._whole(actual) - expected).norm() <= GRADIENT_TOLERANCE * expected.norm()
            ):
                raise WrongResult(f"the gradient of {name} is not the average over the ranks")


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)


def _loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    inputs, labels = batch
    return nn.functional.cross_entropy(model(inputs), labels)


def _batch_of(rank: int, input_shape: tuple[int, ...]) -> Batch:
    generator = torch.Generator().manual_seed(rank)
    inputs = torch.randn(BATCH_SIZE, *input_shape, generator=generator)
    return inputs, torch.randint(CLASSES, (BATCH_SIZE,), generator=generator)
