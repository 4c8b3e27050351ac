"""Reports about torch.distributed's own back ends."""

import time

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
    rank its compression loses nothing. Rank 1 is slow, so that its callbacks could run before its next bucket.
    """
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

    with default_group(tmp_path) as (rank, size):
        model = DistributedDataParallel(network(rank), bucket_cap_mb=bucket_megabytes)
        model.register_comm_hook(PowerSGDState(None, 6, start_powerSGD_iter=2, min_compression_rate=0.5), powerSGD_hook)
        for parameter in model.parameters():
            parameter.register_hook(lambda _: time.sleep(0.02 * rank))
        train(model, model.parameters(), rank, size)
        torch.testing.assert_close(list(model.parameters()), reference(), rtol=0, atol=1e-4)


@pytest.mark.ranks(2)
def test_a_scripts_own_hook_communicates_in_a_callback_while_a_rank_has_joined(tmp_path):
    """All calls have one shape here, so a wrong order would raise no error."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    def twice(_, bucket):
        def again(_):
            return dist.all_reduce(bucket.buffer(), async_op=True).get_future().wait()[0]

        time.sleep(0.02 * rank)
        return allreduce_hook(None, bucket).then(again)

    with default_group(tmp_path) as (rank, _):
        layers = torch.nn.Sequential(*(torch.nn.Linear(1, 1, bias=False) for _ in range(3)))
        for layer, weight in zip(layers, (1, 2, 4), strict=True):
            torch.nn.init.constant_(layer.weight, weight)
        model = DistributedDataParallel(layers, bucket_cap_mb=1e-6)
        model.register_comm_hook(None, twice)
        with model.join():
            for step in range(3 + rank):
                model.zero_grad()
                model(torch.ones(1)).backward()
                assert [float(p.grad) for p in model.parameters()] == ([16, 8, 4] if step < 3 else [8, 4, 2])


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
        loss(all_gather(inputs[rank], dist.group.WORLD), rank).backward()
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


@pytest.mark.ranks(2)
def test_a_default_hook_still_overlaps(tmp_path):
    """Rank 1 begins its backward() only once rank 0's hook has returned."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    with default_group(tmp_path, seconds=10) as (rank, _):
        other, model = dist.new_group(), DistributedDataParallel(torch.nn.Linear(1, 1))
        model.register_comm_hook(None, allreduce_hook)
        inputs = torch.full((1,), 2.0 * rank, requires_grad=True) * 1
        loss = model(inputs).sum()
        if rank == 0:
            inputs.register_hook(lambda _: dist.barrier(other))
        else:
            dist.barrier(other)
        loss.backward()
        assert model.module.weight.grad.item() == 1
