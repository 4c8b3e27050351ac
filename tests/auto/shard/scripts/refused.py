"""Tries what --shard cannot do, and prints each error."""

import atexit
import ctypes
import threading

import torch
from torch import nn

from halay._auto.lockstep import lockstep

model, x = nn.Linear(130, 130), torch.randn(4, 130)
weight = model.weight.detach()


def attempt(name, function):
    try:
        function()
    except Exception as error:
        print(f"{name}: {error}".replace("\n", " "), flush=True)


def in_a_thread():
    thread = threading.Thread(target=attempt, args=("thread", weight.sum))
    thread.start()
    thread.join()


class Projected(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return weight @ x[index]


in_a_thread()
attempt("worker", lambda: list(torch.utils.data.DataLoader(Projected(), num_workers=1)))
attempt("script", lambda: torch.jit.script(model))
attempt("trace", lambda: torch.jit.trace(model, x))
attempt("export", lambda: torch.export.export(model, (x,)))
attempt("share", model.share_memory)
attempt("address", lambda: ctypes.string_at(int(weight.data_ptr()), 4))
attempt("resize", lambda: weight.resize_(3))
attempt("numpy", lambda: weight.numpy().fill(0))
attempt("sparse", lambda: nn.functional.embedding(torch.tensor([1]), model.weight, sparse=True).sum().backward())
attempt("parting", weight.sum if lockstep.rank == 0 else weight.max)
atexit.register(attempt, "exit", weight.sum)
