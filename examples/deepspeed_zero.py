"""Trains a classifier of handwritten digits with DeepSpeed's ZeRO 3, which gives each rank a part of every weight.

halay run -np 2 python examples/deepspeed_zero.py
"""

import warnings
import zlib

import deepspeed
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

# On a CPU, DeepSpeed would first compile a shared-memory extension of its own, which training does not need.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
# It calls two collectives by their old names, and torch would say so in every step.
warnings.filterwarnings("ignore", "`torch.distributed.*` is deprecated", FutureWarning)
deepspeed.init_distributed(dist_backend="halay")

images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16
held_out = torch.arange(len(labels)) % 5 == 0
training_set = TensorDataset(images[~held_out], labels[~held_out])
sampler = DistributedSampler(training_set)
batches = DataLoader(training_set, batch_size=32, sampler=sampler)

torch.manual_seed(0)
network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
config = {
    "train_micro_batch_size_per_gpu": 32,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 100_000, "stage3_param_persistence_threshold": 0},
}
model, *_ = deepspeed.initialize(model=network, optimizer=torch.optim.Adam(network.parameters(), 0.01), config=config)

for epoch in range(15):
    sampler.set_epoch(epoch)
    for batch_images, batch_labels in batches:
        scores = model(batch_images.to(model.device))
        model.backward(nn.functional.cross_entropy(scores, batch_labels.to(model.device)))
        model.step()

with torch.no_grad():
    accuracy = (model(images[held_out].to(model.device)).argmax(dim=1).cpu() == labels[held_out]).float().mean()
with deepspeed.zero.GatheredParameters(list(network.parameters())):
    checksum = zlib.crc32(b"".join(weight.detach().cpu().numpy().tobytes() for weight in network.parameters()))
print(f"rank {model.global_rank}: accuracy {accuracy:.3f}, weights {checksum:08x}")
torch.distributed.destroy_process_group()
