"""Reports about torch.distributed's own back ends."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.c10d.groups import assert_equal, default_group
from tests.c10d.training import assert_close, batches, network, reference, train


@pytest.mark.ranks(2)
@pytest.mark.parametrize("bucket_megabytes", [1e-5, 25])
def test_power_sgd(tmp_path, bucket_megabytes):
    """https://github.com/pytorch/pytorch/issues/58467

    The PowerSGD hook chains allreduces in callbacks, some of them of no elements, and failed on Gloo and MPI. At full
    rank its compression loses nothing.
    """
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

    with default_group(tmp_path) as (rank, size):
        model = DistributedDataParallel(network(rank), bucket_cap_mb=bucket_megabytes)
        model.register_comm_hook(PowerSGDState(None, 6, start_powerSGD_iter=2, min_compression_rate=0.5), powerSGD_hook)
        train(model, model.parameters(), rank, size)
        torch.testing.assert_close(list(model.parameters()), reference(), rtol=0, atol=1e-4)


@pytest.mark.ranks(2)
def test_the_gradient_of_a_gather_whose_result_is_transposed(tmp_path):
    """https://github.com/pytorch/pytorch/issues/120386

    The backward pass of `torch.distributed.nn.all_gather` gave random values if its gradients were not contiguous.
    """
    from torch.distributed.nn import all_gather

    def loss(parts, rank):
        return (torch.cat(parts, 1).T.contiguous() * torch.arange(12.0).view(6, 2) * (rank + 1)).sum()

    inputs = [torch.ones(2, 3, requires_grad=True) for _ in range(2)]
    expected = torch.autograd.grad(loss(inputs, 0) + loss(inputs, 1), inputs)
    with default_group(tmp_path) as (rank, _):
        loss(all_gather(inputs[rank]), rank).backward()
        assert_equal(inputs[rank].grad, expected[rank])


@pytest.mark.ranks(2)
def test_training_with_detailed_debugging(tmp_path):
    """https://github.com/pytorch/pytorch/issues/75011

    `TORCH_DISTRIBUTED_DEBUG=DETAIL` wraps each group and has DDP log more, which made working scripts fail.
    """
    level = dist.get_debug_level()
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        with default_group(tmp_path) as (rank, size):
            model = DistributedDataParallel(network(rank), process_group=dist.new_group([0, 1]))
            train(model, model.parameters(), rank, size)
            assert_close(model.parameters(), reference())
            assert dist.all_gather_object(ranks := [None] * size, rank) is None and ranks == [0, 1]
    finally:
        dist.set_debug_level(level)


@pytest.mark.ranks(3)
def test_a_zero_redundancy_optimizer_gathers_its_state(tmp_path):
    """https://github.com/pytorch/pytorch/pull/54736

    The state that a ZeroRedundancyOptimizer had gathered was wrong if its groups interleaved the model's parameters.
    """
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def run(model, make_optimizer, *place):
        parameters = list(model.parameters())
        optimizer = make_optimizer([{"params": parameters[::2]}, {"params": parameters[1::2]}], lr=0.1, momentum=0.5)
        for x, y in batches(*place):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
        return optimizer

    def sharded(groups, **options):
        return ZeroRedundancyOptimizer(groups, torch.optim.SGD, **options)

    expected = run(network(), torch.optim.SGD)
    with default_group(tmp_path) as (rank, size):
        model = DistributedDataParallel(network(rank))
        optimizer = run(model, sharded, rank, size)
        assert_close(model.parameters(), reference())
        optimizer.consolidate_state_dict(to=1)
        if rank == 1:
            torch.testing.assert_close(optimizer.state_dict()["state"], expected.state_dict()["state"])
