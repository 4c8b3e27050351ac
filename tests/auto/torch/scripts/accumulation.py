"""Accumulation, clipping, a summed loss, a weight penalty, hooks, sparse gradients and a frozen layer."""

import numpy as np
import torch
from torch import nn

torch.set_default_dtype(torch.float64)
generator = np.random.default_rng(0)
model = nn.Sequential(
    nn.Embedding(40, 4, sparse=True), nn.Flatten(), nn.Linear(12, 16), nn.GELU(), nn.Linear(16, 16), nn.Linear(16, 2)
)
model[4].requires_grad_(False)
model[5].weight.register_hook(lambda gradient: gradient.clamp(-2, 2))
offset = torch.zeros(2, requires_grad=True)
dense = [*model[2].parameters(), *model[5].parameters(), offset]
optimizers = [torch.optim.Adam(dense, lr=0.01), torch.optim.SparseAdam(model[0].parameters(), lr=0.01)]
norms = []
for step in range(36):
    inputs, targets = torch.from_numpy(generator.integers(40, size=(11, 3))), torch.randn(11, 2)
    loss = (model(inputs) + offset - targets).abs().sum() + 0.1 * model[2].weight.square().sum()
    loss.backward()
    if step == 18:
        model[4].requires_grad_(True)
        optimizers[0].add_param_group({"params": model[4].parameters()})
    if step % 3 == 2:
        norms.append(nn.utils.clip_grad_norm_(dense, 5.0))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
result = [model.state_dict(), offset, norms]
