"""Work on a device is ordered by events alone, and no memory is reused while it is needed."""

from unittest import mock

import pytest
import torch
from torch import nn

import halay.torch as hvd
from halay._transport.devices import streams
from tests.devices import fake_streams
from tests.devices.path import needs_gpu, on_device_path, own_device

pytestmark = on_device_path(2)


def every_call(device="cpu"):
    """Computes each input just before the call, and at once uses the result and overwrites the input."""
    size = hvd.size()
    for call in (
        hvd.allreduce,
        hvd.allreduce_,
        lambda x: hvd.allreduce(x.long()),
        lambda x: hvd.allreduce(x, op=hvd.Max, compression=hvd.Compression.fp16),
        lambda x: hvd.allreduce_(x.t()),
        lambda x: hvd.grouped_allreduce_([x, x[1:], x * 2])[2],
        lambda x: hvd.allgather(x[hvd.rank() :]),
        lambda x: hvd.broadcast_(x, 0),
        lambda x: hvd.broadcast(x, 0),
        lambda x: hvd.reducescatter(x),
        lambda x: hvd.alltoall(x, [1] * size)[0],
        lambda x: polled(hvd.allreduce_async_(x), x),
        lambda x: late(hvd.allreduce_async(x)),
        lambda x: late(hvd.allgather_async(x)),
        lambda x: late(hvd.alltoall_async(x, [1] * size))[0],
    ):
        x = torch.ones(5, 3, device=device) * hvd.rank()
        call(x).add_(1)
        x.zero_()


def polled(handle, tensor):
    while not hvd.poll(handle):
        pass
    return tensor


def late(handle):
    """The progress thread launches it, since this one is not waiting."""
    while not handle._operation.is_done:
        pass
    return hvd.synchronize(handle)


def training_step(device="cpu"):
    torch.manual_seed(0)
    layers = nn.Linear(4, 6), hvd.SyncBatchNorm(6, momentum=None), nn.Linear(6, 2), nn.Linear(2, 2)
    model = nn.Sequential(*layers).to(device)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model.named_parameters())
    used = model[: 3 + hvd.rank()]  # So one rank makes zeros for the gradients that it lacks.

    def step():
        optimizer.zero_grad()
        used(torch.randn(8, 4, device=device)).square().mean().backward()
        optimizer.step()

    return step


def test_no_call_races_or_makes_the_host_wait():
    with fake_streams.simulated() as device:
        every_call()
    assert (device.problems, device.host_waits) == ([], [])


def test_nor_does_a_training_step():
    with fake_streams.simulated() as device:
        step = training_step()
        for _ in range(4):
            step()
    assert (device.problems, device.host_waits) == ([], [])


def test_a_result_may_be_taken_on_another_stream():
    with fake_streams.simulated() as device:
        x = torch.ones(3)
        handle = hvd.allreduce_async_(x)
        with device.stream(fake_streams.Stream("second")):
            x.record_stream(device.current_stream())
            hvd.synchronize(handle).add_(1)
    assert device.problems == []


def test_work_after_an_asynchronous_call_does_not_hold_it_up():
    with fake_streams.simulated() as device:
        caller = device.current_stream()
        if hvd.rank() == 1:
            hvd.barrier()
        handle = hvd.allreduce_async(torch.ones(3))
        submitted = caller.clock[caller]
        torch.ones(3)
        if hvd.rank() == 0:
            hvd.barrier()
        hvd.synchronize(handle)
        assert streams.own_stream(torch.device("cpu")).clock[caller] == submitted < caller.clock[caller]


OMISSIONS = {
    "the Halay's stream races with the caller's": (fake_streams.Stream, "wait_event"),
    "the caller's stream races with the Halay's": (streams.Handover, "take_back"),
    "memory that could be reused": (fake_streams.Device, "record_stream"),
}


@pytest.mark.parametrize("problem", OMISSIONS)
def test_the_simulation_notices_what_is_left_out(problem):
    with fake_streams.simulated() as device, mock.patch.object(*OMISSIONS[problem]):
        hvd.allreduce(torch.ones(3)).sum().item()
    assert any(problem in found for found in device.problems)
    assert device.host_waits


@needs_gpu
@on_device_path(1, 2)
def test_on_a_gpu_the_host_never_waits():
    if hvd.size() > torch.cuda.device_count():
        return  # Host memory makes it wait.
    device = own_device("cuda")
    step = training_step(device)
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        every_call(device)
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
@on_device_path(1, 2)
def test_on_a_gpu_a_call_waits_for_a_slow_stream():
    device = own_device("cuda")
    for call in (hvd.allreduce, hvd.allgather, lambda x: hvd.allreduce_async(x)(), lambda x: hvd.broadcast(x, 0)):
        with torch.cuda.stream(torch.cuda.Stream(device)):
            x = torch.zeros(1 << 22, device=device)
            torch.cuda._sleep(200_000_000)
            x.fill_(3)
            result = call(x).clone()
            x.zero_()
            assert result.eq(3).all()
