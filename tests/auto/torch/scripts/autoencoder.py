"""A variational autoencoder, which draws noise inside its forward and returns a named tuple."""

from collections import namedtuple

import torch
from torch import nn

torch.set_default_dtype(torch.float64)
Guess = namedtuple("Guess", "image mean spread")


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(16, 6), nn.Sequential(nn.Linear(3, 16), nn.Sigmoid())

    def forward(self, images):
        mean, spread = self.encode(images.view(-1, 16) + 0.1 * torch.randn(len(images), 16)).chunk(2, 1)
        return Guess(self.decode(mean + torch.randn_like(mean) * spread.exp()), mean, spread)


model = Autoencoder()
optimizer = torch.optim.RMSprop(model.parameters(), lr=0.01)
for _ in range(25):
    images = torch.rand(10, 4, 4)
    guess = model(images)
    loss = nn.functional.binary_cross_entropy(guess.image, images.view(-1, 16), reduction="sum")
    (loss + (guess.mean.square() + guess.spread.exp() - guess.spread).sum()).backward()
    optimizer.step()
    optimizer.zero_grad()
result = [model.state_dict(), model.decode(torch.randn(7, 3))]
