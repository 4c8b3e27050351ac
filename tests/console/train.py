"""Fits a line to the samples in this folder. Each rank takes its share of them, and writes down what it has done."""

import json
import socket
from pathlib import Path

import numpy as np
import torch

import horovod.torch as hvd

hvd.init()
data = torch.from_numpy(np.load("samples.npy"))
rows = list(range(hvd.rank(), len(data), hvd.size()))
model = torch.nn.Linear(data.shape[1] - 1, 1, bias=False, dtype=torch.float64)
torch.nn.init.zeros_(model.weight)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.05), model.named_parameters())
for _ in range(10):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(data[rows, :-1]), data[rows, -1:]).backward()
    optimizer.step()
result = {"host": socket.gethostname(), "rows": rows, "weights": model.weight[0].tolist()}
Path(f"rank{hvd.rank()}.json").write_text(json.dumps(result))
