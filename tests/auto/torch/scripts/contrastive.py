"""Every row's loss depends on every other row. Dicts go in and out, and the temperature has no rows."""

import torch
from torch import nn

torch.set_default_dtype(torch.float64)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.images, self.words = nn.Linear(200, 8), nn.EmbeddingBag(30, 8)
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, batch):
        images, words = self.images(batch["image"]), self.words(batch["text"]["ids"])
        return {"pair": tuple(map(nn.functional.normalize, (images, words))), "scale": self.scale.exp(), "kind": "pair"}


model = Towers()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for _ in range(25):
    out = model({"image": torch.randn(13, 200), "text": {"ids": torch.randint(30, (13, 4))}, "name": "train"})
    scores = out["scale"] * out["pair"][0] @ out["pair"][1].T
    loss = sum(nn.functional.cross_entropy(each, torch.arange(13)) for each in (scores, scores.T))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
result = [model.state_dict(), loss]
