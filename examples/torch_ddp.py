"""Trains a classifier of handwritten digits with PyTorch's DistributedDataParallel. Only one word of it is Halay's.

torchrun --nproc-per-node 2 examples/torch_ddp.py
halay run -np 2 python examples/torch_ddp.py
"""

import zlib

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group(backend="halay")

images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16
held_out = torch.arange(len(labels)) % 5 == 0
training_set = TensorDataset(images[~held_out], labels[~held_out])
sampler = DistributedSampler(training_set)
batches = DataLoader(training_set, batch_size=32, sampler=sampler)

torch.manual_seed(dist.get_rank())
network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
model = nn.parallel.DistributedDataParallel(network)  # It starts every rank from the weights of rank 0.
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for epoch in range(15):
    sampler.set_epoch(epoch)
    for batch_images, batch_labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch_images), batch_labels).backward()
        optimizer.step()

accuracy = (network(images[held_out]).argmax(dim=1) == labels[held_out]).float().mean()
checksum = zlib.crc32(b"".join(weight.numpy().tobytes() for weight in network.state_dict().values()))
print(f"rank {dist.get_rank()}: accuracy {accuracy:.3f}, weights {checksum:08x}")
dist.destroy_process_group()
