"""Models that look as if they could be split by rows. Each must be found out."""

import random

import torch
from torch import nn

torch.set_default_dtype(torch.float64)
random.seed(0)
settings = {"kept": None}
is_late = False


def ghost(x, norm):
    return torch.cat([norm(part) for part in x.split(6)])


def keep(x, _):
    settings["kept"] = x.detach()
    return x


def clip_gradient(x, _):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return x


class Coupled(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.first, self.norm, self.last, self.mix = nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 2), mix
        nn.init.zeros_(self.last.weight)  # It hides the coupling from the first result.

    def forward(self, x):
        x = self.mix(self.first(x), self.norm)
        return self.last(x.flip(0) + x if is_late else x)


mixes = [
    lambda x, _: x + 1e-5 * x.mean(0),
    lambda x, _: x / x.detach().abs().max(),
    lambda x, _: x + 1e-5 * x.cumsum(0),
    lambda x, _: x + x[torch.randperm(len(x))],
    lambda x, _: x + torch.cat([x[1:], x[:1]]),
    lambda x, _: (x @ x.T).softmax(1) @ x,
    lambda x, _: x / len(x),
    lambda x, _: x.view(12, 7),
    lambda x, _: x * max(x[:, 0].tolist()),
    lambda x, _: torch.stack([row * number for number, row in enumerate(x)]),
    lambda x, _: x - x.mean(0) if random.random() < 0.3 else x,
    lambda x, _: x - x.mean(0) if torch.rand(()) < 0.3 else x,
    lambda x, _: x - x.mean(0) if x.detach().max() > 4 else x,
    lambda x, _: x,
    ghost,
    keep,
    clip_gradient,
]
result = []
for mix in mixes:
    model = Coupled(mix)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    model(torch.zeros(12, 5))
    for step in range(12):
        is_late = step >= 10
        optimizer.zero_grad()
        (model(torch.randn(12, 5) * (9 if step == 6 else 0.5)) - torch.randn(12, 2)).square().mean().backward()
        optimizer.step()
    is_late = False
    result.append([model.state_dict(), settings["kept"]])
