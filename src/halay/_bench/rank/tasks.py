"""What the benchmark can ask of a rank, and the back end that each contestant answers with."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from halay._bench.rank import Unsupported, WrongResult, backends, tensorflow_backends
from halay._bench.rank.allreduce import time_allreduce
from halay._bench.rank.backends import Backend
from halay._bench.rank.blocks import Blocks
from halay._bench.rank.exchanges import TimedExchange
from halay._bench.rank.loads import Load
from halay._bench.rank.lockstep import Meeting

# Each takes the job's folder. Ranks on several hosts share none.
ON_ANY_HOSTS: dict[str, Callable[[Path | None], Backend]] = {
    "halay.torch": partial(backends.HorovodApi, "halay.torch"),
    "halay.torch sharded": partial(backends.ShardedStep, "halay.torch"),
    "halay.numpy": partial(backends.HorovodApi, "halay.numpy"),
    "gloo": partial(backends.TorchDistributed, "gloo"),
    "mpi": partial(backends.Mpi, keeps_output=True),
    "mpi, new output": partial(backends.Mpi, keeps_output=False),
    "control": backends.Control,
}
BACKENDS: dict[str, Callable[[Path], Backend]] = {
    **ON_ANY_HOSTS,
    "horovod": partial(backends.HorovodApi, "horovod.torch"),
    "halay": partial(backends.TorchDistributed, "halay"),
    "copy": backends.Copy,
    "tcp": backends.Tcp,
    "halay.tensorflow": tensorflow_backends.HalayTensorFlow,
    "mirrored": tensorflow_backends.Mirrored,
    "tensorflow control": tensorflow_backends.TensorFlowBackend,
}


class Timed(Protocol):
    def time(self, calls: int, batches: int) -> list[float]: ...


class Tasks:
    """What `Job.ask` can ask for."""

    _blocks: Blocks
    _call: Timed
    _load: Load

    def __init__(self, backend: Backend, lockstep: Meeting) -> None:
        self._backend = backend
        self._lockstep = lockstep

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            return {"result": getattr(self, request["task"])(**request["arguments"])}
        except WrongResult as error:
            return {"wrong": f"on rank {self._backend.rank}, {error}"}

    def time_allreduce(self, size: int, calls: int, batches: int, dtype: str = "float32") -> list[float]:
        return time_allreduce(self._backend, self._lockstep, size, dtype, calls, batches)

    def prepare_exchange(self, name: str, size: int) -> None:
        self._call = TimedExchange(name, size, self._backend, self._lockstep)

    def prepare_collective(self, name: str, size: int) -> None:
        from halay._bench.rank.collectives import TimedCall

        self._call = TimedCall(name, size, self._backend.rank, self._backend.size, self._lockstep)

    def prepare_load(self, way: str, amount: int) -> None:
        assert isinstance(self._backend, backends.HorovodApi)
        self._call = self._load = Load(way, amount, self._backend, self._lockstep)

    def conclude_load(self) -> int:
        return self._load.conclude()

    def time_prepared(self, calls: int, batches: int) -> list[float]:
        return self._call.time(calls, batches)

    def drop_prepared(self) -> None:
        del self._call

    def prepare_training(self, part: str, model: str) -> tuple[bool, str]:
        """Whether the contestant is ready, and a remark on how it trains or why it can't."""
        try:
            self._blocks = self._backend.prepare_training(part, model, self._lockstep)
        except Unsupported as reason:
            return False, str(reason)
        return True, self._blocks.remark

    def time_training(self, steps: int, together: bool) -> float:
        return self._blocks.time_together(steps) if together else self._blocks.time_alone(steps)

    def check_training(self) -> None:
        self._blocks.check_weights()
