"""A rank that trains until it is killed, as its library's users would write it, and reports each step."""

import json
import os
import socket
import sys
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from halay._bench.rank import socket_in
from halay._bench.rank.blocks import CLASSES
from halay._bench.rank.torch_models import MODELS

_BATCH = 64
# Takes how often the job has recovered, the rank, the job's size and the step's number.
Report = Callable[[int, int, int, int], None]


class Trainee:
    def __init__(self) -> None:
        self.model = MODELS["conv"].build()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        self._inputs, self._labels = torch.randn(_BATCH, 1, 28, 28), torch.randint(CLASSES, (_BATCH,))

    def step(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        torch.autograd.backward(torch.nn.functional.cross_entropy(model(self._inputs), self._labels))
        optimizer.step()

    def digest(self) -> int:
        return zlib.crc32(torch.nn.utils.parameters_to_vector(self.model.parameters()).detach().numpy().tobytes())


def with_halay(trainee: Trainee, folder: Path, report: Report) -> None:
    import halay.torch as hvd

    hvd.init()
    optimizer = hvd.DistributedOptimizer(trainee.optimizer, trainee.model.named_parameters())
    first_size = hvd.size()

    def train(state: Any) -> None:
        while True:
            trainee.step(trainee.model, optimizer)
            state.step += 1
            report(first_size - hvd.size(), hvd.rank(), hvd.size(), state.step)
            state.commit()

    hvd.elastic.run(train)(hvd.elastic.TorchState(trainee.model, optimizer, step=0))


def with_torchrun(trainee: Trainee, folder: Path, report: Report) -> None:
    dist: Any = torch.distributed
    restarts, checkpoint, step = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), folder / "checkpoint", 0
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun keeps its store. Without a prefix, Gloo would call the addresses of the last attempt and not recover.
    dist.init_process_group("gloo", store=dist.PrefixStore(f"attempt {restarts}", store), rank=rank, world_size=size)
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        trainee.model.load_state_dict(saved["model"])
        trainee.optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    model = torch.nn.parallel.DistributedDataParallel(trainee.model)
    while True:
        trainee.step(model, trainee.optimizer)
        step += 1
        report(restarts, rank, size, step)
        if rank == 0:
            saved = {"model": trainee.model.state_dict(), "optimizer": trainee.optimizer.state_dict(), "step": step}
            torch.save(saved, folder / "unfinished")
            (folder / "unfinished").replace(checkpoint)


def main(library: str, folder: Path) -> None:
    connection = socket.socket(socket.AF_UNIX)
    with socket_in(folder) as address:
        connection.connect(address)
    threading.Thread(target=_end_with, args=(connection,), daemon=True).start()
    trainee = Trainee()

    def report(*place: int) -> None:
        connection.sendall(json.dumps([time.monotonic(), *place, trainee.digest(), os.getpid()]).encode() + b"\n")

    {"halay": with_halay, "torchrun": with_torchrun}[library](trainee, folder, report)


def _end_with(connection: socket.socket) -> None:
    try:
        connection.recv(1)
    finally:
        os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
