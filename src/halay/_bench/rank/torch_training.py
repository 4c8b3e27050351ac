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
from halay._bench.rank.blocks import GRADIENT_TOLERANCE, AfterStep, Blocks
from halay._bench.rank.lockstep import Meeting
from halay._bench.rank.torch_models import MODELS, Batch

# Of the distance that a step moves a tensor. Adam magnifies the rounding of gradients that are nearly zero.
_STEP_TOLERANCE = 0.05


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
    def __init__(self, model: str, backend: Backend, lockstep: Meeting) -> None:
        super().__init__(backend.exchanges, lockstep)
        torch.set_num_threads(1)
        torch.manual_seed(0)
        self._model = MODELS[model]
        plain = self._model.build()
        hooked = copy.deepcopy(plain)
        self._batch = self._model.batch_of(backend.rank)
        self._alone = _Trainer(plain, self._model.optimizer(plain), lockstep.wait)
        self._together = _Trainer(
            *self._distribute(hooked, backend), (lambda: None) if backend.exchanges else lockstep.wait
        )
        # Contestants plan their buckets from the first step, so a later one may go another way.
        for _ in range(3):
            plain.load_state_dict({name: self._whole(weight) for name, weight in hooked.state_dict().items()})
            self._together.step(self._batch)
            if backend.exchanges:
                self._check_step(backend)

    def _distribute(self, model: nn.Module, backend: Backend) -> tuple[nn.Module, torch.optim.Optimizer]:
        return backend.distribute(model, self._model.optimizer(model))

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

    def _check_step(self, backend: Backend) -> None:
        """The last step must be that of one process on all the ranks' batches."""
        model, optimizer = self._alone.model, self._alone.optimizer
        optimizer.zero_grad()
        for rank in range(backend.size):
            (_loss(model, self._model.batch_of(rank)) / backend.size).backward()
        before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
        optimizer.step()
        hooked_weights = list(self._together.model.parameters())
        for number, (name, plain) in enumerate(model.named_parameters()):
            hooked = hooked_weights[number]
            expected, actual = plain.grad, hooked.grad
            if backend.keeps_whole_gradients and (
                expected is None
                or actual is None
                or not (self._whole(actual) - expected).norm() <= GRADIENT_TOLERANCE * expected.norm()
            ):
                raise WrongResult(f"the gradient of {name} is not the average over the ranks")
            weight = plain.detach()
            allowed = _STEP_TOLERANCE * (weight - before[name]).norm() + torch.finfo().eps * weight.norm()
            if not (self._whole(hooked.detach()) - weight).norm() <= allowed:
                raise WrongResult(f"{name} has not moved as the average gradient would move it")


def _loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    inputs, labels = batch
    return nn.functional.cross_entropy(model(inputs), labels)
