"""A model that returns its own loss, keeps things on itself and in a global, and checkpoints its layers."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.set_default_dtype(torch.float64)
history = []


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2), nn.Tanh()) for _ in range(3))
        self.head, self.calls = nn.Linear(8, 1), 0

    def forward(self, x, y):
        self.calls += 1
        x = self.blocks[0](x)
        x = checkpoint(self.blocks[1], x, use_reentrant=False)
        self.features = checkpoint(self.blocks[2], x, use_reentrant=True)
        history.append(len(x))
        return nn.functional.mse_loss(self.head(self.features), y)


model = Regressor()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(25):
    optimizer.zero_grad()
    (model(torch.randn(9, 8), torch.randn(9, 1)) + model.features.std()).backward()
    optimizer.step()
result = [model.state_dict(), model.calls, history, model.features]
