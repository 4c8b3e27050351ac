"""Trains epochs until the file `stop` is in the folder that it is given, and then leaves its results there."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

SAMPLES, BATCH, PASSES = 47, 3, 2
DATA = torch.randn(SAMPLES, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def build(norm, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 6), norm(6), nn.Tanh(), nn.Linear(6, 2)).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)


def run_pass(model, optimizer, scheduler, samples, number):
    inputs, targets = DATA[samples].split([4, 2], 1)
    nn.functional.mse_loss(model(inputs), targets).backward()
    if number % PASSES == 0:
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def main(folder):
    import horovod.torch as hvd

    hvd.init()
    model, optimizer, scheduler = build(hvd.SyncBatchNorm, hvd.rank())
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), backward_passes_per_step=PASSES)
    sampler = hvd.elastic.ElasticSampler(range(SAMPLES))
    loader = DataLoader(range(SAMPLES), BATCH, sampler=sampler, num_workers=1, persistent_workers=True)

    @hvd.elastic.run
    def train(state):
        while True:
            sampler.set_epoch(state.epoch)
            for index, samples in enumerate(loader):
                state.passes += 1
                run_pass(model, optimizer, scheduler, samples, state.passes)
                sampler.record_batch(index, BATCH)
                state.log += json.dumps([state.epoch, hvd.allgather_object(samples.tolist())]) + "\n"
                if state.passes % 3 == 0:  # Every other commit falls within a step.
                    state.commit()
                    print(json.dumps({"size": hvd.size(), "rank": hvd.rank(), "pid": os.getpid()}), flush=True)
                    time.sleep(0.05)  # Keeps the log short, however long a newcomer takes to start.
            state.epoch += 1
            if hvd.broadcast_object((folder / "stop").exists()):
                return

    state = hvd.elastic.TorchState(model, optimizer, scheduler=scheduler, sampler=sampler, epoch=0, passes=0, log="")
    train(state)
    torch.save((model.state_dict(), state.log), folder / f"rank{hvd.rank()}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
