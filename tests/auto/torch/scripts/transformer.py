"""Attention with dropout in float32, masks with and without rows, changing lengths, and a look at the whole mask."""

import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(30, 16), nn.Linear(16, 5)
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, words, order, *, padding):
        if not padding.any():
            padding = None
        return self.out(self.encoder(self.embed(words), order, padding))


model = Tagger()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(24):
    length = (8, 5, 11)[step % 3]
    words, padding = torch.randint(30, (8, length)), torch.zeros(8, length, dtype=torch.bool)
    padding[0, -2:] = step % 4 != 3  # Only the first rank's rows have any.
    order = torch.ones(length, length, dtype=torch.bool).triu(1)
    loss = nn.functional.cross_entropy(model(words, order, padding=padding).transpose(1, 2), words % 5)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
result = [model.state_dict(), loss]
