"""What each rank of the demo runs: an ordinary PyTorch script, with Horovod's lines numbered."""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn

import halay.torch as hvd
from halay._demo.data import DataSet, Split, load

_PEAK_LEARNING_RATE = 5e-3
_SECONDS_BETWEEN_REPORTS = 2.0

# Turns some rows of a split into the model's inputs and their labels.
Fetch = Callable[[Split, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


def main(place: Path | None, epochs: int, batch_size: int) -> None:
    hvd.init()  # 1. Join the job.
    data = load(place)
    fetch = _normalising_fetch(data.train)
    torch.manual_seed(0)
    model = _conv_net(data.train.images.shape[1], data.train.images.shape[2], data.classes)
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]  # twice as fast on a CPU
    seconds = _train(model, data, fetch, epochs, batch_size)
    correct, counted = _test(model, data.test, fetch, batch_size)
    _report(f"Test accuracy: {correct / counted:.2%} ({correct:,} of {counted:,})")
    _report(f"Throughput: {epochs * len(data.train) / seconds:,.0f} images/s ({seconds:.1f} s of training)")


def _train(model: nn.Module, data: DataSet, fetch: Fetch, epochs: int, batch_size: int) -> float:
    """Returns the seconds that training took."""
    optimizer = hvd.DistributedOptimizer(  # 2. Average the gradients across the ranks.
        torch.optim.Adam(model.parameters()), named_parameters=model.named_parameters()
    )
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)  # 3. Start from the same weights.
    steps = math.ceil(len(data.train) / batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _PEAK_LEARNING_RATE, total_steps=epochs * steps)
    shuffle = torch.Generator().manual_seed(0)

    started = reported = time.perf_counter()
    for epoch in range(1, epochs + 1):
        heading = f"Epoch {epoch:{len(str(epochs))}}/{epochs}"
        epoch_loss = torch.zeros(())
        for step, batch in enumerate(torch.randperm(len(data.train), generator=shuffle).split(batch_size)):
            images, labels = fetch(data.train, batch[hvd.rank() :: hvd.size()])  # 4. Take this rank's share.
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels, reduction="sum")
            # With this weight the ranks' average is the whole batch's mean, even when shares are unequal.
            (loss * hvd.size() / len(batch)).backward()
            optimizer.step()
            schedule.step()
            epoch_loss += loss.detach()
            if time.perf_counter() - reported > _SECONDS_BETWEEN_REPORTS:
                _report(f"{heading}  {step / steps:4.0%}")
                reported = time.perf_counter()
        _report(f"{heading}  loss {hvd.allreduce(epoch_loss, op=hvd.Sum).item() / len(data.train):.4f}")
        reported = time.perf_counter()
    return time.perf_counter() - started


def _test(model: nn.Module, test: Split, fetch: Fetch, batch_size: int) -> tuple[int, int]:
    """Returns how many images were classified correctly, and how many were seen, over all ranks."""
    counts = torch.zeros(2, dtype=torch.int64)
    with torch.no_grad():
        # DistributedSampler would pad the shares to one length, and so count some images twice.
        for rows in torch.arange(len(test))[hvd.rank() :: hvd.size()].split(batch_size):
            images, labels = fetch(test, rows)
            counts[0] += (model(images).argmax(dim=1) == labels).sum()
            counts[1] += len(rows)
    correct, counted = hvd.allreduce(counts, op=hvd.Sum).tolist()
    return correct, counted


def _report(line: str) -> None:
    if hvd.rank() == 0:  # 5. Speak from one rank.
        print(line, flush=True)


def _conv_net(height: int, width: int, classes: int) -> nn.Module:
    """No dropout and no batch norm, so that the result doesn't depend on how the batch is divided."""
    # Large images are pooled harder, which keeps the dense layer at 8 x 8 positions at most.
    pool = [max(2, math.ceil(side / 16)) for side in (height, width)]
    positions = math.ceil(height / (2 * pool[0])) * math.ceil(width / (2 * pool[1]))
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.MaxPool2d((pool[0], pool[1]), ceil_mode=True),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * positions, 64),
        nn.ReLU(),
        nn.Linear(64, classes),
    )


def _normalising_fetch(train: Split) -> Fetch:
    # Images are converted a batch at a time: all of them as floats would take four times the memory.
    sample = train.images[:: math.ceil(len(train) / 2000)].astype(np.float64)
    mean, deviation = float(sample.mean()), float(sample.std()) or 1.0

    def fetch(split: Split, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        images = torch.from_numpy(split.images[rows.numpy()]).float().unsqueeze(1)
        return (images - mean) / deviation, torch.from_numpy(split.labels[rows.numpy()])

    return fetch


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    options = parser.parse_args()
    main(options.data, options.epochs, options.batch_size)
