"""Reports about Horovod's PyTorch API."""

import warnings

import pytest
import torch
from torch import nn

import horovod.torch as hvd
from tests.torch.training import assert_same, assert_same_on_all_ranks, compare, random, seeded


@pytest.mark.ranks(2)
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_the_gradients_of_single_losses_are_looked_at_before_the_step(op):
    """https://github.com/horovod/horovod/issues/947

    A script clears the gradients and calls backward() for each of its losses, and then for their weighted sum. Horovod
    failed an assertion in the second backward().
    """

    def script(run):
        optimizer = run.optimizer()
        for step in range(3):
            losses, norms = [run.loss(step), run.loss(step + 10)], []
            for loss in losses:
                optimizer.zero_grad()
                loss.backward(retain_graph=True)
                norms.append(run.model[0].weight.grad.norm())
            run.model.zero_grad(set_to_none=False)
            sum(loss / norm for loss, norm in zip(losses, norms, strict=True)).backward()
            optimizer.step()

    compare(script, op=op)


def quantizing(seed):
    """Its observers' buffers are empty until its first call."""
    with warnings.catch_warnings(action="ignore"):  # torch is retiring this API.
        from torch.ao import quantization

        model = seeded(lambda: nn.Sequential(quantization.QuantStub(), nn.Linear(4, 3)), seed)
        model.qconfig = quantization.get_default_qat_qconfig()
        return quantization.prepare_qat(model)


@pytest.mark.ranks(2)
def test_quantization_aware_training():
    """https://github.com/pytorch/pytorch/issues/32082

    DDP could not broadcast a model with fake quantization, whose buffers have no values before the first batch.
    """
    batch, expected = random(8, 4, dtype=torch.float32), quantizing(0)
    model = quantizing(hvd.rank())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    assert_same(model(batch), expected(batch))

    model = quantizing(hvd.rank())
    if hvd.rank() == 0:
        model(batch)
    with pytest.raises(hvd.MismatchError, match="weight_fake_quant"):
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.elastic.TorchState(model).sync()
    assert_same(model.state_dict(), expected.state_dict())
    assert_same_on_all_ranks(model(batch).detach())


@pytest.mark.ranks(2)
def test_unnamed_calls_pair_after_ranks_have_made_different_numbers():
    """https://github.com/horovod/horovod/pull/3300

    An unnamed call was named after a local counter, so ranks that had made unequally many calls never met again.
    """
    alone = hvd.add_process_set([1])
    for _ in range(3 * hvd.rank()):
        hvd.allreduce(torch.ones(1))
        hvd.allgather(torch.ones(1), process_set=alone)
        hvd.barrier()
    hvd.join()
    assert hvd.allgather(torch.tensor([hvd.rank()])).tolist() == [0, 1]
    hvd.barrier()
    assert hvd.synchronize(hvd.broadcast_async(torch.tensor(hvd.rank()), 1)) == 1
