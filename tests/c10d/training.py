"""A small model, and how one process trains it on every rank's data."""

import torch
from torch import nn

STEPS, ROWS = 4, 12


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 5))


def batches(rank=0, size=1):
    generator = torch.Generator().manual_seed(1)
    for _ in range(STEPS):
        yield tuple(torch.randn(ROWS, width, generator=generator).chunk(size)[rank] for width in (6, 5))


def sgd(parameters):
    """Unlike Adam, it shows a gradient that is off by a factor."""
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5)


def train(model, parameters, rank=0, size=1):
    optimizer = sgd(parameters)
    for x, y in batches(rank, size):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()


def reference():
    model = network()
    train(model, model.parameters())
    return [parameter.detach() for parameter in model.parameters()]


def assert_close(actual, expected):
    torch.testing.assert_close([tensor.detach() for tensor in actual], list(expected), rtol=1e-5, atol=1e-6)
