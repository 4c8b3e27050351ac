"""`python large.py FOLDER OPTIMIZER WIDTH [MIB]` builds, trains and saves 16 square layers: 256 MiB at a width of 2048.

It prints its loss, and the MiB by which its peak exceeds the interpreter's own memory, which is read after a small
model has done the same. MIB limits the growth of the address space from there.
"""

import ctypes
import os
import resource
import sys

import torch
from torch import nn

folder, kind = sys.argv[1:3]


def status(name):
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) * 1024 for line in file if line.startswith(name))


def run(width, depth):
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())))
    if kind == "adam":
        optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    else:
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(2):
        x = torch.randn(16, width)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), x) + 1e-6 * sum(p.square().sum() for p in model.parameters())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"{folder}/checkpoint.pt")
    return loss.item()


torch.set_num_threads(1)
run(128, 2)
own = status("VmRSS")
if sys.argv[4:]:
    limit = status("VmSize") + int(sys.argv[4]) * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
loss = run(int(sys.argv[3]), 16)
# Only rank 0's output is shown, but every rank's figure counts.
figures = f"{loss} {(status('VmHWM') - own) / 2**20:.0f}\n".encode()
libc = ctypes.CDLL(None)
libc.write(libc.creat(f"{folder}/{os.getpid()}.peak".encode(), 0o600), figures, len(figures))
print(figures.decode(), end="")
