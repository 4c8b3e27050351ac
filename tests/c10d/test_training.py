"""torch's ways to train in parallel, each against one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.c10d.groups import default_group
from tests.c10d.training import assert_close, batches, network, reference, sgd, train


def whole(model):
    return [parameter.full_tensor() for parameter in model.parameters()]


def mesh_of(*shape, names=None):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", shape, mesh_dim_names=names)


@pytest.mark.transports("memory", "gloo")
@pytest.mark.ranks(3)
def test_ddp(tmp_path):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    with default_group(tmp_path) as (rank, size):
        for options, hook in [
            ({}, None),
            ({"bucket_cap_mb": 1e-5, "gradient_as_bucket_view": True}, None),
            ({"find_unused_parameters": True}, None),
            ({"static_graph": True}, allreduce_hook),
        ]:
            model = DistributedDataParallel(network(rank), **options)
            if hook:
                model.register_comm_hook(None, hook)
            train(model, model.parameters(), rank, size)
            assert_close(model.parameters(), reference())


@pytest.mark.ranks(2)
def test_ddp_with_sparse_gradients_and_uneven_inputs(tmp_path):
    with default_group(tmp_path) as (rank, _):
        table = DistributedDataParallel(nn.Embedding(4, 2, sparse=True))
        table(torch.tensor([0, rank + 1])).sum().backward()
        assert table.module.weight.grad.to_dense()[:, 0].tolist() == [1, 0.5, 0.5, 0]

        model = DistributedDataParallel(nn.Linear(1, 1, bias=False))
        with model.join():
            for _ in range(1 + 2 * rank):
                model.zero_grad()
                model(torch.ones(1)).backward()
        assert model.module.weight.grad == (0.5 if rank else 1)


@pytest.mark.transports("memory", "gloo")
@pytest.mark.ranks(3)
def test_fsdp2(tmp_path):
    from torch.distributed.fsdp import fully_shard

    with default_group(tmp_path) as (rank, size):
        model, mesh = network(), mesh_of(size)
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
        train(model, model.parameters(), rank, size)
        assert_close(whole(model), reference())


@pytest.mark.ranks(3)
def test_tensor_parallel(tmp_path):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    with default_group(tmp_path) as (_, size):
        model = parallelize_module(network(), mesh_of(size), {"0": ColwiseParallel(), "2": RowwiseParallel()})
        train(model, model.parameters())
        assert_close(whole(model), reference())


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_fsdp2_over_tensor_parallel_and_a_checkpoint(tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def shard(seed):
        model = parallelize_module(network(seed), mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return fully_shard(model, mesh=mesh["dp"])

    with default_group(tmp_path):
        mesh = mesh_of(2, 2, names=("dp", "tp"))
        model, other = shard(0), shard(1)
        train(model, model.parameters(), mesh["dp"].get_local_rank(), 2)
        checkpoint.async_save(model.state_dict(), checkpoint_id=tmp_path / "checkpoint").result()
        checkpoint.load(other.state_dict(), checkpoint_id=tmp_path / "checkpoint")
        assert_close(whole(other), reference())


@pytest.mark.transports("memory", "gloo")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
def test_a_two_stage_pipeline(tmp_path, schedule):
    from torch.distributed import pipelining

    with default_group(tmp_path) as (rank, _):
        part = network()[2:] if rank else network()[:2]
        stage = pipelining.PipelineStage(part, rank, 2, torch.device("cpu"))
        steps, optimizer = getattr(pipelining, schedule)(stage, 3, nn.functional.mse_loss), sgd(part.parameters())
        for x, y in batches():
            optimizer.zero_grad()
            steps.step(target=y) if rank else steps.step(x)
            optimizer.step()
        assert_close(part.parameters(), reference()[2 * rank : 2 * rank + 2])
        dist.barrier()
