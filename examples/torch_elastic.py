"""Trains a classifier of handwritten digits, and goes on when a worker is killed.

halay run -np 3 --min-np 2 --checkpoint-dir checkpoints python examples/torch_elastic.py
"""

import zlib

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import halay.torch as hvd

hvd.init()

images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16
held_out = torch.arange(len(labels)) % 5 == 0
training_set = TensorDataset(images[~held_out], labels[~held_out])
# When the job's size changes, it shares out what is left of the epoch.
sampler = hvd.elastic.ElasticSampler(training_set)
batches = DataLoader(training_set, batch_size=32, sampler=sampler)

torch.manual_seed(hvd.rank())
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), lr=0.01), model.named_parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=10)


# Before each call, every rank gets the state of rank 0. After a failure, that is the last commit.
@hvd.elastic.run
def train(state):
    while sampler.epoch < 15:
        for index, (batch_images, batch_labels) in enumerate(batches):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch_images), batch_labels).backward()
            optimizer.step()
            sampler.record_batch(index, len(batch_labels))
            state.commit()
        scheduler.step()
        sampler.set_epoch(sampler.epoch + 1)
        state.commit()


train(hvd.elastic.TorchState(model, optimizer, scheduler=scheduler, sampler=sampler))

accuracy = (model(images[held_out]).argmax(dim=1) == labels[held_out]).float().mean()
checksum = zlib.crc32(b"".join(weight.numpy().tobytes() for weight in model.state_dict().values()))
print(f"rank {hvd.rank()}: accuracy {accuracy:.3f}, weights {checksum:08x}")
