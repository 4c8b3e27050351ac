"""The optimizer, whole and sharded, and DDP on the "halay" back end, each against a single process."""

import copy
import warnings

import torch
import torch.distributed as dist

import horovod.torch as hvd

warnings.filterwarnings("error", "Detected call of `lr_scheduler")
hvd.init()
torch.manual_seed(0)
first = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)).double()
batches = torch.randn(4, 6, 8).double()
share = slice(hvd.rank(), None, hvd.size())


def train(rows, wrap_model=lambda model: model, wrap_optimizer=lambda optimizer: optimizer):
    model = wrap_model(copy.deepcopy(first))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    optimizer = wrap_optimizer(optimizer)
    for batch in batches:
        optimizer.zero_grad()
        model(batch[rows]).square().mean().backward()
        optimizer.step()
        scheduler.step()
    return list(model.parameters())


expected = train(slice(None))
torch.testing.assert_close(train(share, wrap_optimizer=hvd.DistributedOptimizer), expected)
sharded = train(share, wrap_optimizer=lambda optimizer: hvd.DistributedOptimizer(optimizer, shard=True))
torch.testing.assert_close(sharded, expected)
assert hvd.allreduce(torch.full((3,), hvd.rank(), dtype=torch.bfloat16)).tolist() == [0.5] * 3

if torch.__version__ >= "2.7":
    dist.init_process_group("halay")
    torch.testing.assert_close(train(share, wrap_model=torch.nn.parallel.DistributedDataParallel), expected)
    dist.destroy_process_group()
print("right on", hvd.cross_size())
