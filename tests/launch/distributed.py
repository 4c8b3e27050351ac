"""A torchrun script that knows nothing of Halay. Given a file, it saves there, and rank 1 dies in the first run."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

STEPS = 4


def train(model, rows, steps, after_step=lambda step: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in steps:
        optimizer.zero_grad()
        model(rows).square().mean().backward()
        optimizer.step()
        after_step(step)


def new_model():
    torch.manual_seed(1)
    return torch.nn.Linear(3, 1)


def main(checkpoint=None):
    dist.init_process_group("gloo", timeout=timedelta(seconds=50))
    rank, size = dist.get_rank(), dist.get_world_size()
    reference, model, first = new_model(), new_model(), 0
    data = torch.randn(size, 2, 3)
    train(reference, data, range(STEPS))
    if checkpoint and os.path.exists(checkpoint):
        first, weights = torch.load(checkpoint)
        model.load_state_dict(weights)

    def save_and_die(step):
        if checkpoint and step == 1:
            if rank == 0:
                torch.save((step + 1, model.state_dict()), checkpoint)
            dist.barrier()
            if rank == 1:
                os._exit(5)

    train(torch.nn.parallel.DistributedDataParallel(model), data[rank], range(first, STEPS), save_and_die)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    print(f"trained from step {first} with {size} ranks")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
