"""For torchrun, or with --deepspeed for that launcher. Each rank checks that it has the weights of a single process."""

import copy
import socket
import sys

import torch
import torch.distributed as dist

torch.manual_seed(0)
rows, targets, network = torch.randn(24, 5), torch.randn(24, 1), torch.nn.Linear(5, 1)
alone = copy.deepcopy(network)
optimizer = torch.optim.SGD(network.parameters(), 0.1)
if "--deepspeed" in sys.argv:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist_backend="halay")
    config = {"train_batch_size": len(rows), "gradient_clipping": 0}
    model, *_ = deepspeed.initialize(model=network, optimizer=optimizer, config=config)
    backward, step = model.backward, model.step
else:
    dist.init_process_group("gloo")
    model, backward, step = torch.nn.parallel.DistributedDataParallel(network), torch.Tensor.backward, optimizer.step

share = slice(dist.get_rank(), None, dist.get_world_size())
reference = torch.optim.SGD(alone.parameters(), 0.1)
for _ in range(10):
    optimizer.zero_grad()
    backward(torch.nn.functional.mse_loss(model(rows[share]), targets[share]))
    step()
    reference.zero_grad()
    torch.nn.functional.mse_loss(alone(rows), targets).backward()
    reference.step()
torch.testing.assert_close(network.state_dict(), alone.state_dict())
sys.stdout.write(f"{socket.gethostname()} trained on {len(rows[share])} of {len(rows)} rows\n")
del model
dist.destroy_process_group()
