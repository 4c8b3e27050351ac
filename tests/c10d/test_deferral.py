"""With no core to spare, DDP's buckets are reduced by the thread that called backward(), when that ends."""

import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from halay._engine import driver
from halay._engine.execute import Executor
from halay.torch._c10d.caller import Caller
from tests.c10d.groups import default_group


class Nested(nn.Linear):
    def forward(self, inputs):
        return checkpoint(super().forward, inputs, use_reentrant=True)


@pytest.mark.ranks(2)
def test_only_the_outermost_backward_reduces_its_own_buckets(tmp_path):
    threads, run = [], Executor.run

    with pytest.MonkeyPatch.context() as patch, default_group(tmp_path) as (rank, _):
        patch.setattr(Caller, "_can_overlap", lambda _: False)
        patch.setattr(driver, "_TICK_SECONDS", 600)
        for layer, is_deferred in ((nn.Linear, True), (Nested, False)):
            model = DistributedDataParallel(layer(1, 1))
            loss = model(torch.full((1,), 2.0 * rank, requires_grad=True)).sum()
            with pytest.MonkeyPatch.context() as watch:
                watch.setattr(Executor, "run", lambda *given: threads.append(threading.current_thread()) or run(*given))
                loss.backward()
            assert model.module.weight.grad.item() == 1
            assert (threads.pop() is threading.current_thread()) == is_deferred


@pytest.mark.ranks(2)
def test_a_bucket_goes_on_while_its_backward_waits_for_the_peer(tmp_path):
    with pytest.MonkeyPatch.context() as patch, default_group(tmp_path) as (rank, _):
        patch.setattr(Caller, "_can_overlap", lambda _: False)
        other, model = dist.new_group(), DistributedDataParallel(nn.Linear(1, 1))
        inputs = torch.full((1,), 2.0 * rank, requires_grad=True) * 1
        if rank == 0:
            inputs.register_hook(lambda _: dist.barrier(other))
        model(inputs).sum().backward()
        if rank == 1:
            dist.barrier(other)
        assert model.module.weight.grad.item() == 1
