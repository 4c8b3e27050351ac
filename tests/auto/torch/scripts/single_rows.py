"""Batches of every size down to one row, through a model whose `squeeze()` would drop a lone row's dimension."""

import torch
from torch import nn

torch.set_default_dtype(torch.float64)


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.drop, self.out = nn.GRU(3, 8, batch_first=True), nn.Dropout(0.3), nn.Linear(8, 1)

    def forward(self, steps):
        outputs, _ = self.gru(steps)
        return self.out(self.drop(outputs)).mean(1).squeeze()


model = Scorer()
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
for rows in [12] * 20 + [7, 5, 4, 3, 2, 1, 12]:
    optimizer.zero_grad()
    (model(torch.randn(rows, 4, 3)) - 1).square().mean().backward()
    optimizer.step()
result = model.state_dict()
