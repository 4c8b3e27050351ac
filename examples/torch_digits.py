"""Trains a classifier of handwritten digits in PyTorch.

halay run -np 2 python examples/torch_digits.py
"""

import zlib

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import halay.torch as hvd

hvd.init()

images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16
held_out = torch.arange(len(labels)) % 5 == 0
training_set = TensorDataset(images[~held_out], labels[~held_out])
# It gives every rank a shard of the same length, so all take the same number of steps.
sampler = DistributedSampler(training_set, num_replicas=hvd.size(), rank=hvd.rank())
batches = DataLoader(training_set, batch_size=32, sampler=sampler)

torch.manual_seed(hvd.rank())
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
# This optimizer applies the average of the ranks' gradients.
optimizer = hvd.DistributedOptimizer(
    torch.optim.Adam(model.parameters(), lr=0.01), named_parameters=model.named_parameters()
)
# Each rank drew its own weights. All start from those of rank 0.
hvd.broadcast_parameters(model.state_dict(), root_rank=0)

for epoch in range(15):
    sampler.set_epoch(epoch)
    for batch_images, batch_labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch_images), batch_labels).backward()
        optimizer.step()

accuracy = (model(images[held_out]).argmax(dim=1) == labels[held_out]).float().mean()
checksum = zlib.crc32(b"".join(weight.numpy().tobytes() for weight in model.state_dict().values()))
print(f"rank {hvd.rank()}: accuracy {accuracy:.3f}, weights {checksum:08x}")
