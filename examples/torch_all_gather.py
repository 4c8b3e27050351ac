"""A first collective on the "halay" back end of torch.distributed.

torchrun --nproc-per-node 2 examples/torch_all_gather.py
"""

import torch
import torch.distributed as dist

dist.init_process_group(backend="halay")
rank, size = dist.get_rank(), dist.get_world_size()

own = torch.full((4,), rank, dtype=torch.float16)
table = torch.empty(size, 4, dtype=torch.float16)
dist.all_gather(list(table), own)  # A row from each rank.

print(f"rank {rank}: a table of shape {tuple(table.shape)} whose first column is {table[:, 0].tolist()}")
dist.destroy_process_group()
