"""DeepSpeed and megatron-core, each against one process. They keep global state, so they get a job of their own."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.c10d.training import ROWS, assert_close, batches, network, reference, sgd, train

in_their_job = pytest.mark.ranks(2, seconds=300, environments={"libraries": {"DS_ACCELERATOR": "cpu"}})


@in_their_job
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.slow
def test_deepspeed_zero(stage):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(
        dist_backend="halay"
    )  # From the launcher's variables. The group stays for the next test.
    assert dist.get_backend() == "halay"
    buckets = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 100)
    config = {
        "train_batch_size": ROWS,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, **buckets},
    }
    module = network()
    model, *_ = deepspeed.initialize(model=module, optimizer=sgd(module.parameters()), config=config)
    for x, y in batches(dist.get_rank(), 2):
        model.backward(nn.functional.mse_loss(model(x), y))
        model.step()
    with deepspeed.zero.GatheredParameters(list(module.parameters())):
        assert_close(module.parameters(), reference())


@pytest.mark.slow
@in_their_job
@pytest.mark.parametrize("gathers", [False, True], ids=["split", "gathered"])
def test_megatrons_parallel_linear_layers(gathers):
    from megatron.core import ModelParallelConfig, parallel_state
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    if not dist.is_initialized():
        dist.init_process_group("halay")
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2, create_gloo_process_groups=False)
    config = ModelParallelConfig(tensor_model_parallel_size=2, use_cpu_initialization=True)
    common = {"config": config, "init_method": nn.init.zeros_, "bias": True, "skip_bias_add": False}
    first = ColumnParallelLinear(6, 12, gather_output=gathers, **common)
    second = RowParallelLinear(12, 5, input_is_parallel=not gathers, **common)
    parameters = [first.weight, first.bias, second.weight, second.bias]

    def own_parts(weights):
        rank = int(os.environ["RANK"])
        return [weights[0].chunk(2)[rank], weights[1].chunk(2)[rank], weights[2].chunk(2, 1)[rank], weights[3]]

    for parameter, part in zip(parameters, own_parts(list(network().parameters())), strict=True):
        parameter.data.copy_(part.detach())
    try:
        with mock.patch.object(torch.cuda, "current_device", lambda: "cpu"):  # Where its gather puts the result.
            train(lambda x: second(first(x)[0].tanh())[0], parameters)
    finally:
        parallel_state.destroy_model_parallel()
    assert_close(parameters, own_parts(reference()))
