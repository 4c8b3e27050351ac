"""Each contestant's way to sum and to train, through the calls that its users make."""

import json
import os
import re
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from halay._bench.hosts import ADDRESSES
from halay._bench.rank.blocks import Blocks
from halay._bench.rank.lockstep import Lockstep
from halay._config import read_settings

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer

Values = NDArray[np.float32]


class Backend:
    """A library is imported by its own back end alone, so that no rank holds two of them."""

    exchanges = True
    rank: int
    size: int

    def bind_allreduce(self, values: Values) -> Callable[[], object]:
        """A call that sums `values` across the ranks, in place."""
        raise TypeError(f"{type(self).__name__} has no allreduce")

    def prepare_training(self, part: str, model: str, lockstep: Lockstep) -> Blocks:
        from halay._bench.rank.torch_training import TorchBlocks

        return TorchBlocks(model, self, lockstep)

    def distribute(self, model: "Module", optimizer: "Optimizer") -> tuple["Module", "Optimizer"]:
        """Makes a PyTorch model and its optimizer average their gradients across the ranks."""
        raise TypeError(f"{type(self).__name__} does not train")

    def finish(self) -> None:
        """Does what the library asks for before a process exits."""


class HalayTorch(Backend):
    def __init__(self, folder: Path) -> None:
        import halay.torch as hvd

        hvd.init()
        self.rank, self.size = hvd.rank(), hvd.size()

    def bind_allreduce(self, values: Values) -> Callable[[], object]:
        import torch

        import halay.torch as hvd

        tensor = torch.from_numpy(values)
        return lambda: hvd.allreduce_(tensor, op=hvd.Sum)

    def distribute(self, model: "Module", optimizer: "Optimizer") -> tuple["Module", "Optimizer"]:
        import halay.torch as hvd

        return model, hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())


class HalayNumpy(Backend):
    def __init__(self, folder: Path) -> None:
        import halay.numpy as hvd

        hvd.init()
        self.rank, self.size = hvd.rank(), hvd.size()

    def bind_allreduce(self, values: Values) -> Callable[[], object]:
        import halay.numpy as hvd

        return lambda: hvd.allreduce_(values, op=hvd.Sum)


class TorchDistributed(Backend):
    def __init__(self, name: str, folder: Path) -> None:
        import torch.distributed as dist

        self.rank, self.size = _placement()
        dist.init_process_group(name, init_method=f"file://{folder}/store", rank=self.rank, world_size=self.size)

    def bind_allreduce(self, values: Values) -> Callable[[], object]:
        import torch
        import torch.distributed as dist

        tensor = torch.from_numpy(values)
        return lambda: dist.all_reduce(tensor)

    def prepare_training(self, part: str, model: str, lockstep: Lockstep) -> Blocks:
        from halay._bench.rank.sharded_training import ShardedBlocks

        if part == "fsdp2":
            return ShardedBlocks(model, self, lockstep)
        blocks = super().prepare_training(part, model, lockstep)
        if part == "training":
            blocks.remark = "runs DistributedDataParallel."
        return blocks

    def distribute(self, model: "Module", optimizer: "Optimizer") -> tuple["Module", "Optimizer"]:
        from torch.nn.parallel import DistributedDataParallel

        # Bucket views spare DDP a copy of every gradient.
        return DistributedDataParallel(model, gradient_as_bucket_view=True), optimizer

    def finish(self) -> None:
        import torch.distributed as dist

        dist.destroy_process_group()


class Mpi(Backend):
    def __init__(self, folder: Path) -> None:
        from mpi4py import MPI

        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        # An interrupted MPICH leaves its shared memory behind. Once all have mapped it, the name can go.
        MPI.COMM_WORLD.Barrier()
        for segment in re.findall(r"/dev/shm/mpich_\w+$", Path("/proc/self/maps").read_text(), re.MULTILINE):
            Path(segment).unlink(missing_ok=True)
        _take_own_cores(self.rank, self.size)

    def bind_allreduce(self, values: Values) -> Callable[[], object]:
        from mpi4py import MPI

        world: Any = MPI.COMM_WORLD
        return lambda: world.Allreduce(MPI.IN_PLACE, values)


class Copy(Backend):
    """Every rank copies its buffer once: the cost of merely moving that much memory."""

    exchanges = False

    def __init__(self, folder: Path) -> None:
        self.rank, self.size = _placement()
        _take_own_cores(self.rank, self.size)

    def bind_allreduce(self, values: Values) -> Callable[[], object]:
        return partial(values.copy().data.__setitem__, slice(None), values.data)


class Tcp(Backend):
    """The ranks of two hosts send each other one buffer's worth, in both directions at once: the link's limit."""

    exchanges = False

    def __init__(self, folder: Path) -> None:
        self.rank, self.size = _placement()
        host, self._local_rank = divmod(self.rank, self.size // 2)
        with socket.create_server((ADDRESSES[host], 0)) as server:
            ports = Lockstep(folder / "ports", self.rank, self.size).gather(server.getsockname()[1])
            partner = (ADDRESSES[0], ports[self._local_rank])
            self._connection = socket.create_connection(partner) if host else server.accept()[0]
        self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._sender = ThreadPoolExecutor(1)

    def bind_allreduce(self, values: Values) -> Callable[[], object]:
        share = np.array_split(values.view(np.uint8), self.size // 2)[self._local_rank]
        arriving = share.copy()

        def swap() -> None:
            sending = self._sender.submit(self._connection.sendall, share.data)
            rest = arriving.data
            while len(rest):
                if not (count := self._connection.recv_into(rest, 0, socket.MSG_WAITALL)):
                    raise ConnectionError("the other host closed the connection")
                rest = rest[count:]
            sending.result()

        return swap


class Control(Backend):
    """Trains with no exchange, and so shows the error of the method itself."""

    exchanges = False

    def __init__(self, folder: Path) -> None:
        self.rank, self.size = _placement()

    def distribute(self, model: "Module", optimizer: "Optimizer") -> tuple["Module", "Optimizer"]:
        return model, optimizer


class TensorFlowBackend(Backend):
    """As it stands it changes nothing, which makes it the control."""

    exchanges = False
    strategy: Any = None

    def __init__(self, folder: Path) -> None:
        import tensorflow as tf

        tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.threading.set_inter_op_parallelism_threads(1)
        self.rank, self.size = _placement()

    def prepare_training(self, part: str, model: str, lockstep: Lockstep) -> Blocks:
        from halay._bench.rank.tensorflow_training import prepare

        return prepare(part, model, self, lockstep)

    def distribute_tape(self, tape: Any) -> Any:
        return tape

    def distribute_optimizer(self, optimizer: Any) -> Any:
        """For `fit`."""
        return optimizer


class HalayTensorFlow(TensorFlowBackend):
    exchanges = True

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        import halay.tensorflow as hvd

        hvd.init()

    def distribute_tape(self, tape: Any) -> Any:
        import halay.tensorflow as hvd

        return hvd.DistributedGradientTape(tape)

    def distribute_optimizer(self, optimizer: Any) -> Any:
        import halay.tensorflow.keras as hvd

        return hvd.DistributedOptimizer(optimizer)


class Mirrored(TensorFlowBackend):
    exchanges = True

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        import tensorflow as tf

        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            ports = Lockstep(folder / "ports", self.rank, self.size).gather(placeholder.getsockname()[1])
        workers = [f"127.0.0.1:{port}" for port in ports]
        task = {"type": "worker", "index": self.rank}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
        self.strategy = tf.distribute.MultiWorkerMirroredStrategy()


BACKENDS: dict[str, Callable[[Path], Backend]] = {
    "halay.torch": HalayTorch,
    "halay.numpy": HalayNumpy,
    "halay": partial(TorchDistributed, "halay"),
    "gloo": partial(TorchDistributed, "gloo"),
    "mpi": Mpi,
    "copy": Copy,
    "tcp": Tcp,
    "control": Control,
    "halay.tensorflow": HalayTensorFlow,
    "mirrored": Mirrored,
    "tensorflow control": TensorFlowBackend,
}


def _placement() -> tuple[int, int]:
    placement = read_settings().placement
    return placement.rank, placement.size


def _take_own_cores(rank: int, size: int) -> None:
    """Ranks that spin lose a whole time slice whenever two of them land on one core."""
    cores = sorted(os.sched_getaffinity(0))
    if size <= len(cores):
        os.sched_setaffinity(0, cores[rank::size])
