"""Models that count, log now and then, or take a list with an entry for each row."""

import numpy as np
import torch
from torch import nn

torch.set_default_dtype(torch.float64)


class Base(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.layer, self.tally, self.means = nn.Linear(6, 3), np.zeros(1), []


class CountsInArray(Base):
    def forward(self, x, step):
        self.tally += 1
        return self.layer(x)


class CountsInClass(Base):
    def forward(self, x, step):
        CountsInClass.calls += 1
        return self.layer(x)


class Iterates(Base):
    def __init__(self):
        super().__init__()
        self.factors = iter(range(1000))

    def forward(self, x, step):
        return self.layer(x) * next(self.factors) / 30


class Logs(Base):
    def forward(self, x, step):
        if step in (5, 11):
            self.means.append(x.mean().item())
        return self.layer(x)


class Weighs(Base):
    def forward(self, x, weights):
        return self.layer(x) * torch.tensor(weights[: len(x)])[:, None]


CountsInClass.calls = 0
result = []
for model in (CountsInArray(), CountsInClass(), Iterates(), Logs(), Weighs()):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(30):
        extra = [1 + step * row / 100 for row in range(12)] if isinstance(model, Weighs) else step
        optimizer.zero_grad()
        model(torch.randn(12, 6), extra).square().mean().backward()
        optimizer.step()
    result.append([model.state_dict(), model.tally.item(), model.calls, model.means])
