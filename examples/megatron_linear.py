"""Trains a classifier of handwritten digits on CPUs, with its hidden layer split between the ranks by megatron-core.

halay run -np 2 python examples/megatron_linear.py
"""

import zlib

import torch
import torch.distributed as dist
from megatron.core import ModelParallelConfig, parallel_state
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from sklearn.datasets import load_digits
from torch import nn

dist.init_process_group(backend="halay")
size = dist.get_world_size()
parallel_state.initialize_model_parallel(tensor_model_parallel_size=size, create_gloo_process_groups=False)

images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16
held_out = torch.arange(len(labels)) % 5 == 0

torch.manual_seed(0)  # The ranks are one model, so they draw the same weights and the same batches.
config = ModelParallelConfig(tensor_model_parallel_size=size, use_cpu_initialization=True)
common = {"config": config, "init_method": nn.init.xavier_uniform_, "bias": True, "skip_bias_add": False}
first = ColumnParallelLinear(64, 32 * size, gather_output=False, **common)
second = RowParallelLinear(32 * size, 10, input_is_parallel=True, **common)
optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()], lr=0.01)


def model(batch):
    hidden, _ = first(batch)  # This rank's 32 units.
    scores, _ = second(hidden.relu())  # The sum of all ranks' parts.
    return scores


training_rows = torch.arange(len(labels))[~held_out]
for _ in range(15):
    for rows in training_rows[torch.randperm(len(training_rows))].split(64):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()

accuracy = (model(images[held_out]).argmax(dim=1) == labels[held_out]).float().mean()
checksum = zlib.crc32(second.bias.detach().numpy().tobytes())  # The only weights that every rank holds.
print(f"rank {dist.get_rank()}: accuracy {accuracy:.3f}, weights {checksum:08x}")
dist.destroy_process_group()
