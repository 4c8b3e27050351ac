"""Each contestant's way to sum and to train, through the calls that its users make."""

from __future__ import annotations

import importlib
import os
import re
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from halay._bench.rank.blocks import Blocks
from halay._bench.rank.lockstep import Lockstep, Meeting
from halay._bench.rank.patterns import Values, aligned_values

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer

ROOT = 0


class Backend:
    """A library is imported by its own back end alone, so that no rank holds two of them."""

    exchanges = True
    keeps_whole_gradients = True
    rank: int
    size: int

    def bind_allreduce(self, values: Values) -> Callable[[], object]:
        """A call that sums `values` across the ranks, in place."""
        raise TypeError(f"{type(self).__name__} has no allreduce")

    def bind_exchange(self, name: str, values: Values, count: int) -> Callable[[], object]:
        """A call of that collective that returns its `count` elements. Only a broadcast works in place."""
        raise TypeError(f"{type(self).__name__} has no {name}")

    def prepare_training(self, part: str, model: str, lockstep: Meeting) -> Blocks:
        from halay._bench.rank.torch_training import TorchBlocks

        return TorchBlocks(model, self, lockstep)

    def distribute(self, model: Module, optimizer: Optimizer) -> tuple[Module, Optimizer]:
        """Makes a PyTorch model and its optimizer average their gradients across the ranks."""
        raise TypeError(f"{type(self).__name__} does not train")

    def finish(self) -> None:
        """Does what the library asks for before a process exits."""


class HorovodApi(Backend):
    """A binding of Halay, or of Horovod itself."""

    def __init__(self, module: str, folder: Path | None) -> None:
        self.hvd: Any = importlib.import_module(module)
        self._wrap: Callable[[Values], Any] = _as_tensor if module.endswith("torch") else np.asarray
        self.hvd.init()
        self.rank, self.size = self.hvd.rank(), self.hvd.size()

    def bind_allreduce(self, values: Values) -> Callable[[], object]:
        hvd, tensor = self.hvd, self._wrap(values)
        return lambda: hvd.allreduce_(tensor, op=hvd.Sum)

    def bind_exchange(self, name: str, values: Values, count: int) -> Callable[[], object]:
        hvd, tensor = self.hvd, self._wrap(values)
        calls: dict[str, Callable[[], object]] = {
            "broadcast": lambda: hvd.broadcast_(tensor, ROOT),
            "allgather": lambda: hvd.allgather(tensor),
            "reducescatter": lambda: hvd.reducescatter(tensor, op=hvd.Sum),
            "alltoall": lambda: hvd.alltoall(tensor),
        }
        return calls[name]

    def distribute(self, model: Module, optimizer: Optimizer) -> tuple[Module, Optimizer]:
        return model, self.hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())

    def finish(self) -> None:
        self.hvd.shutdown()


class ShardedStep(HorovodApi):
    keeps_whole_gradients = False

    def distribute(self, model: Module, optimizer: Optimizer) -> tuple[Module, Optimizer]:
        return model, self.hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters(), shard=True)


class TorchDistributed(Backend):
    def __init__(self, name: str, folder: Path | None) -> None:
        import torch.distributed as dist

        self.rank, self.size = placement()
        method = f"file://{folder}/store" if folder else "env://"
        dist.init_process_group(name, init_method=method, rank=self.rank, world_size=self.size)

    def bind_allreduce(self, values: Values) -> Callable[[], object]:
        import torch.distributed as dist

        tensor = _as_tensor(values)
        return lambda: dist.all_reduce(tensor)

    def bind_exchange(self, name: str, values: Values, count: int) -> Callable[[], object]:
        import torch

        dist: Any = torch.distributed
        tensor = _as_tensor(values)
        function = {
            "broadcast": dist.broadcast,
            "allgather": getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor,
            "reducescatter": getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor,
            "alltoall": dist.all_to_all_single,
        }[name]

        def in_place() -> Tensor:
            function(tensor, ROOT)
            return tensor

        def into_new() -> Tensor:
            output = torch.empty(count)
            function(output, tensor)
            return output

        return in_place if name == "broadcast" else into_new

    def prepare_training(self, part: str, model: str, lockstep: Meeting) -> Blocks:
        from halay._bench.rank.sharded_training import ShardedBlocks

        if part == "fsdp2":
            return ShardedBlocks(model, self, lockstep)
        blocks = super().prepare_training(part, model, lockstep)
        if part == "training":
            blocks.remark = "runs DistributedDataParallel."
        return blocks

    def distribute(self, model: Module, optimizer: Optimizer) -> tuple[Module, Optimizer]:
        from torch.nn.parallel import DistributedDataParallel

        # Bucket views spare DDP a copy of every gradient.
        return DistributedDataParallel(model, gradient_as_bucket_view=True), optimizer

    def finish(self) -> None:
        import torch.distributed as dist

        dist.destroy_process_group()


class Mpi(Backend):
    def __init__(self, folder: Path | None, keeps_output: bool) -> None:
        from mpi4py import MPI

        self._keeps_output = keeps_output
        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        # An interrupted MPICH leaves its shared memory behind. Once all have mapped it, the name can go.
        MPI.COMM_WORLD.Barrier()
        for segment in re.findall(r"/dev/shm/mpich_\w+$", Path("/proc/self/maps").read_text(), re.MULTILINE):
            Path(segment).unlink(missing_ok=True)
        if folder:
            _take_own_cores(self.rank, self.size)

    def bind_allreduce(self, values: Values) -> Callable[[], object]:
        from mpi4py import MPI

        world: Any = MPI.COMM_WORLD
        return lambda: world.Allreduce(MPI.IN_PLACE, values)

    def bind_exchange(self, name: str, values: Values, count: int) -> Callable[[], object]:
        from mpi4py import MPI

        world: Any = MPI.COMM_WORLD
        if name == "broadcast":
            return lambda: world.Bcast(values, ROOT) or values
        functions = {"allgather": world.Allgather, "reducescatter": world.Reduce_scatter_block}
        function = {**functions, "alltoall": world.Alltoall}[name]
        if self._keeps_output:
            kept = aligned_values(4 * count)
            kept.fill(-1)
            return lambda: function(values, kept) or kept

        def into_new() -> Values:
            output = np.empty(count, np.float32)
            function(values, output)
            return output

        return into_new


class Copy(Backend):
    """Every rank copies its buffer once: the cost of merely moving that much memory."""

    exchanges = False

    def __init__(self, folder: Path) -> None:
        self.rank, self.size = placement()
        _take_own_cores(self.rank, self.size)

    def bind_allreduce(self, values: Values) -> Callable[[], object]:
        return partial(values.copy().data.__setitem__, slice(None), values.data)


class Tcp(Backend):
    """The ranks of two hosts send each other one buffer's worth, in both directions at once: the link's limit."""

    exchanges = False

    def __init__(self, folder: Path) -> None:
        from halay._bench.hosts import ADDRESSES

        self.rank, self.size = placement()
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

    def __init__(self, folder: Path | None) -> None:
        self.rank, self.size = placement()

    def distribute(self, model: Module, optimizer: Optimizer) -> tuple[Module, Optimizer]:
        return model, optimizer


def placement() -> tuple[int, int]:
    from halay._config import read_settings

    place = read_settings().placement
    return place.rank, place.size


def _as_tensor(values: Values) -> Tensor:
    import torch

    tensor = torch.from_numpy(values)
    return tensor.view(torch.bfloat16) if values.dtype == np.int16 else tensor


def _take_own_cores(rank: int, size: int) -> None:
    """Ranks that spin lose a whole time slice whenever two of them land on one core."""
    cores = sorted(os.sched_getaffinity(0))
    if size <= len(cores):
        os.sched_setaffinity(0, cores[rank::size])
