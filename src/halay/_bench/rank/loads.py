"""The loads of the part `scale` on one rank. Each job gets one, so that none finds memory that another left."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from halay._bench.rank import WrongResult
from halay._bench.rank.allreduce import check_sum
from halay._bench.rank.backends import HorovodApi
from halay._bench.rank.batches import time_batches
from halay._bench.rank.lockstep import Meeting
from halay._bench.rank.memory import PeakMemory
from halay._bench.rank.patterns import aligned_values

_ELEMENTS = 1024  # in each of many tensors


class Load:
    _run: Callable[[], object]
    _check: Callable[[], None]
    _memory: PeakMemory

    def __init__(self, way: str, amount: int, backend: HorovodApi, meeting: Meeting) -> None:
        """`amount` is the bytes of an "allreduce", and otherwise the number of tensors."""
        self._meeting = meeting
        if way == "allreduce":
            self._one_tensor(amount, backend)
        else:
            self._many_tensors(way, amount, backend)

    def time(self, calls: int, batches: int) -> list[float]:
        return time_batches(self._run, self._meeting, calls, batches)

    def conclude(self) -> int:
        """Returns the peak memory beyond the tensors. The check comes after that, since it takes some itself."""
        taken = self._memory.taken()
        self._meeting.wait()
        self._check()
        return taken

    def _one_tensor(self, size: int, backend: HorovodApi) -> None:
        values = aligned_values(size)
        values.fill(0)
        self._memory = PeakMemory()
        self._run = backend.bind_allreduce(values)
        self._check = partial(check_sum, self._run, values, backend.rank, backend.size)

    def _many_tensors(self, way: str, count: int, backend: HorovodApi) -> None:
        import torch

        hvd, names = backend.hvd, [f"tensor{number}" for number in range(count)]
        named = {name: torch.zeros(_ELEMENTS) for name in names}
        inputs = outputs = list(named.values())
        if way == "optimizer":
            weights = {name: torch.zeros(_ELEMENTS, requires_grad=True) for name in names}
            outputs = list(weights.values())
            # This step adds each gradient to its weight.
            optimizer = torch.optim.SGD(outputs, lr=1, maximize=True)
            _step(optimizer, outputs, inputs)  # what PyTorch itself takes, with the gradients, is not Halay's
            self._memory = PeakMemory()
            self._run = partial(_step, hvd.DistributedOptimizer(optimizer, weights.items()), outputs, inputs)
        else:
            self._memory = PeakMemory()
            self._run = {"grouped": partial(hvd.grouped_allreduce_, inputs), "named": partial(_named, hvd, named)}[way]
        self._check = partial(self._check_averages, inputs, outputs, backend)

    def _check_averages(self, inputs: list[Any], outputs: list[Any], backend: HorovodApi) -> None:
        ramp = np.arange(_ELEMENTS) / _ELEMENTS
        for number, tensor in enumerate(inputs):
            tensor.numpy()[:] = ramp + number + backend.rank
        self._run()
        for number, tensor in enumerate(outputs):
            if not np.allclose(tensor.detach().numpy(), ramp + number + (backend.size - 1) / 2, rtol=1e-5):
                raise WrongResult(f"tensor {number} of {len(outputs)} is not the average over the ranks")


def _step(optimizer: Any, weights: list[Any], gradients: list[Any]) -> None:
    import torch

    optimizer.zero_grad()
    torch.autograd.backward(weights, gradients)
    optimizer.step()


def _named(hvd: Any, tensors: dict[str, Any]) -> None:
    for handle in [hvd.allreduce_async_(tensor, name=name) for name, tensor in tensors.items()]:
        hvd.synchronize(handle)
