"""Measures the images per second at which PyTorch trains a small residual network on random pixels.

halay run -np 2 python examples/torch_synthetic.py --iterations 50
"""

import argparse
import time
import zlib

import torch
from torch import nn

import halay.torch as hvd

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
for flag, default, meaning in [
    ("--batch-size", 32, "images in a step, on each rank"),
    ("--image-size", 32, "pixels along a side"),
    ("--width", 16, "channels in the first of three stages; each stage doubles them"),
    ("--blocks", 3, "residual blocks in each stage"),
    ("--warmup", 3, "steps before the clock starts"),
    ("--iterations", 20, "timed steps"),
]:
    parser.add_argument(flag, type=int, default=default, metavar="N", help=f"{meaning} (default: {default})")
options = parser.parse_args()
if min(vars(options).values()) < 1:
    parser.error("every option must be 1 or more")


def convolution(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.branch = nn.Sequential(convolution(channels, channels), nn.ReLU(), convolution(channels, channels))

    def forward(self, features):
        return torch.relu(features + self.branch(features))


def build_network():
    layers, channels = [], 3
    for stage in range(3):
        layers += [convolution(channels, options.width << stage, stride=2 if stage else 1), nn.ReLU()]
        channels = options.width << stage
        layers += [Residual(channels) for _ in range(options.blocks)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))


hvd.init()
torch.manual_seed(hvd.rank())
images = torch.randn(options.batch_size, 3, options.image_size, options.image_size)
labels = torch.randint(10, (options.batch_size,))
model = build_network()
optimizer = hvd.DistributedOptimizer(
    torch.optim.SGD(model.parameters(), lr=0.001), named_parameters=model.named_parameters()
)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)


def train(steps):
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()


train(options.warmup)
started = time.perf_counter()
train(options.iterations)
# The job is as slow as its slowest rank.
seconds = max(hvd.allgather_object(time.perf_counter() - started))

if hvd.rank() == 0:
    count = options.iterations * options.batch_size * hvd.size()
    print(f"{count} images on {hvd.size()} ranks in {seconds:.4g} s: {count / seconds:.1f} images/s")
checksum = zlib.crc32(b"".join(weight.detach().numpy().tobytes() for weight in model.parameters()))
print(f"rank {hvd.rank()}: weights {checksum:08x}")
