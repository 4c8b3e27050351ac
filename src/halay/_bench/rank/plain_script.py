"""A compute-bound script that knows nothing of Halay: `plain_script.py STEPS`. It prints its times and losses."""

import json
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

_BATCH = 64


def _block(before: int, after: int) -> list[nn.Module]:
    return [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()]


def main(steps: int) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        *_block(3, 32), nn.MaxPool2d(2), *_block(32, 128), *_block(128, 128), nn.MaxPool2d(2), *_block(128, 256),
        nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(1024, 10),
    )  # fmt: skip
    data = TensorDataset(torch.randn(10 * _BATCH, 3, 32, 32), torch.randint(10, (10 * _BATCH,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)
    losses: list[float] = []
    began = time.monotonic()
    while len(losses) < steps:
        for (images, labels), _ in zip(DataLoader(data, _BATCH, True), range(steps - len(losses)), strict=False):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    said = {"seconds": time.monotonic() - began, "losses": losses}
    sys.stdout.write(f"halay-bench: {json.dumps(said)}\n")


if __name__ == "__main__":
    main(int(sys.argv[1]))
