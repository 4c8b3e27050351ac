"""What PyTorch adds to the collective: bfloat16, gradients and devices."""

import numpy as np
import pytest
import torch

import halay.torch as hvd
from halay._transport.adasum import arithmetic
from tests.adasum.paper import adasum, expected, values
from tests.devices.path import on_device_path, on_every_device, own_device


def mine(rank=None):
    return torch.from_numpy(values(hvd.rank() if rank is None else rank))


def test_bfloat16_is_rounded_as_torch_rounds_it():
    bits = np.arange(0, 2**32, 2**15, dtype=np.uint32)
    floats = np.concatenate([bits, bits + 1, bits - 1]).view(np.float32)
    result = arithmetic.widen(arithmetic.narrow(floats, "bfloat16"), "bfloat16")
    np.testing.assert_array_equal(result, torch.from_numpy(floats).bfloat16().float().numpy())


@pytest.mark.ranks(3)
def test_16_bit_results_are_rounded_once():
    for dtype in (torch.bfloat16, torch.float16):
        reference = adasum([mine(rank).to(dtype).double().numpy() for rank in range(3)])
        assert torch.equal(hvd.allreduce(mine().to(dtype), op=hvd.Adasum), torch.from_numpy(reference).to(dtype))


@pytest.mark.ranks(3)
def test_the_gradient_is_the_adasum_of_the_gradients():
    x = torch.ones(5, 3, requires_grad=True)
    hvd.allreduce(x, op=hvd.Adasum, postscale_factor=2).backward(mine())
    np.testing.assert_allclose(x.grad, 2 * expected(range(3)), atol=1e-5)
    with pytest.raises(ValueError, match="to_dense"):
        hvd.sparse_allreduce_async(mine().to_sparse(), "sparse", hvd.Adasum)


@pytest.mark.slow
@on_device_path(3)
@on_every_device
@pytest.mark.transports("memory", "gloo")
def test_tensors_on_devices_are_averaged_within_each_host(kind):
    hosts = [[0, 1, 2]] if hvd.local_size() == 3 else [[0, 1], [2]]
    reference = adasum([np.mean([values(rank) for rank in ranks], 0) for ranks in hosts])
    tensor = mine().to(own_device(kind))
    np.testing.assert_allclose(hvd.allreduce(tensor.t(), op=hvd.Adasum).cpu(), reference.T, atol=1e-5)
    hvd.synchronize(hvd.allreduce_async_(tensor, op=hvd.Adasum, prescale_factor=2))
    np.testing.assert_allclose(tensor.cpu(), 2 * reference, atol=1e-5)
