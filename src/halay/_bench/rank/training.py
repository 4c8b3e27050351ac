"""Times training steps on one rank, with a contestant's communication and without any."""

import copy
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from halay._bench.rank import WrongResult
from halay._bench.rank.backends import Backend
from halay._bench.rank.lockstep import Lockstep
from halay._bench.rank.models import CLASSES, MODELS

_BATCH_SIZE = 64
# Low, so that a model never learns its one batch by heart: denormal gradients would slow its steps.
_LEARNING_RATE = 1e-3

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


class Trainers:
    """Two copies of one model: a plain one, and one that the contestant has hooked."""

    def __init__(self, model: str, backend: Backend, lockstep: Lockstep) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        build, input_shape = MODELS[model]
        plain = build()
        hooked = copy.deepcopy(plain)
        self._backend = backend
        self._lockstep = lockstep
        self._batch = _batch_of(backend.rank, input_shape)
        # Ranks that exchange nothing still meet once a step. Waiting for the slowest rank is a cost of
        # synchronous training as such, and not of the library.
        self._alone = _Trainer(plain, _sgd(plain), lockstep.wait)
        self._together = _Trainer(
            *backend.distribute(hooked, _sgd(hooked)), (lambda: None) if backend.exchanges else lockstep.wait
        )
        self._together.step(self._batch)
        if backend.exchanges:
            self._check_gradients([_batch_of(rank, input_shape) for rank in range(backend.size)])
        self._together.step(self._batch)  # DDP rebuilds its buckets in its second step

    def time_together(self, steps: int) -> float:
        elapsed, _ = self._time_block(self._together, steps)
        return elapsed / steps

    def time_alone(self, steps: int) -> float:
        # A library whose threads poll would slow this reference too, and so flatter itself.
        elapsed, background = self._time_block(self._alone, steps)
        return (elapsed - background) / steps

    def check_weights(self) -> None:
        checksum = 0
        for weight in self._together.model.parameters():
            checksum = zlib.crc32(weight.detach().numpy().tobytes(), checksum)
        if self._backend.exchanges and not self._lockstep.all_hold(checksum):
            raise WrongResult("the weights differ from another rank's after training")

    def _check_gradients(self, batches: list[Batch]) -> None:
        """The first step's gradients must be those of one process on all the ranks' batches."""
        for batch in batches:
            (_loss(self._alone.model, batch) / len(batches)).backward()
        pairs = zip(self._alone.model.named_parameters(), self._together.model.parameters(), strict=True)
        for (name, plain), hooked in pairs:
            expected, actual = plain.grad, hooked.grad
            if expected is None or actual is None or not (actual - expected).norm() <= 1e-3 * expected.norm():
                raise WrongResult(f"the gradient of {name} is not the average over the ranks")

    def _time_block(self, trainer: _Trainer, steps: int) -> tuple[float, float]:
        """The seconds that passed, and the CPU seconds that other threads used in that time."""
        trainer.step(self._batch)  # brings this copy's weights back into the cache
        self._lockstep.wait()
        background, started = _background_cpu_seconds(), time.perf_counter()
        for _ in range(steps):
            trainer.step(self._batch)
        return time.perf_counter() - started, _background_cpu_seconds() - background


def _background_cpu_seconds() -> float:
    return time.process_time() - time.thread_time()


def _sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=_LEARNING_RATE)


def _loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    inputs, labels = batch
    return nn.functional.cross_entropy(model(inputs), labels)


def _batch_of(rank: int, input_shape: tuple[int, ...]) -> Batch:
    generator = torch.Generator().manual_seed(rank)
    inputs = torch.randn(_BATCH_SIZE, *input_shape, generator=generator)
    return inputs, torch.randint(CLASSES, (_BATCH_SIZE,), generator=generator)
