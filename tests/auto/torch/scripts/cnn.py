"""Batch norm, dropout, shuffling, a scheduler, evaluation, and a last batch of two rows."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.set_default_dtype(torch.float64)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.Dropout2d(0.2), nn.MaxPool2d(2)
        )
        self.hidden, self.norm, self.out = nn.Linear(54, 16), nn.BatchNorm1d(16, momentum=None), nn.Linear(16, 4)

    def forward(self, x):
        x = self.norm(self.hidden(torch.flatten(self.features(x), 1))).relu()
        return F.log_softmax(self.out(F.dropout(x, 0.3, self.training)), dim=1)


data = TensorDataset(torch.randn(16 * 8 + 2, 1, 8, 8), torch.randint(4, (16 * 8 + 2,)))
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
losses = []
for _ in range(3):
    model.train()
    for images, labels in DataLoader(data, batch_size=16, shuffle=True):
        optimizer.zero_grad()
        F.nll_loss(model(images), labels).backward()
        optimizer.step()
    scheduler.step()
    model.eval()
    with torch.inference_mode():
        losses.append(sum(F.nll_loss(model(x), y, reduction="sum").item() for x, y in DataLoader(data, 26)))
result = [model.state_dict(), losses, torch.rand(3)]
