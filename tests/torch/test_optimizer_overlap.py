"""Buckets that leave during backward(), and steps that turn out unlike the ones that they were planned from."""

import contextlib
import copy
import os
import time
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import halay.numpy
import halay.torch as hvd
from halay._runtime.process_sets import engine_of
from halay.torch import _overlap
from tests.devices import fake_streams
from tests.torch.overlap import forced_overlap, in_pairs
from tests.torch.training import assert_values, compare, descend, leaf

on_two_ranks = pytest.mark.ranks(2)
as_on_a_device = pytest.mark.ranks(2, environments={"device": {"HALAY_DEVICE_BACKENDS": "cpu:gloo"}})


def wide():
    return nn.Sequential(nn.Linear(4, 768), nn.Tanh(), nn.Linear(768, 768), nn.Tanh(), nn.Linear(768, 2)).double()


def step(optimizer, loss):
    optimizer.zero_grad()
    loss().backward()
    optimizer.step()


def planned(*parameters, **options):
    """An optimizer that has seen a step with every gradient, and whose next review is not due after the next step."""
    optimizer = descend(*parameters, **options)
    for _ in range(4):
        step(optimizer, lambda: sum(0 * parameter.sum() for parameter in parameters))
    optimizer.zero_grad()
    return optimizer


@contextlib.contextmanager
def watching_submissions():
    engine, operations = engine_of(hvd.global_process_set), []
    real = engine.submit

    def submit(*arguments, **keywords):
        operations.append(real(*arguments, **keywords))
        return operations[-1]

    with mock.patch.object(engine, "submit", submit):
        yield operations


def train_and_await_a_bucket_inside_backward():
    """Nothing is forced. The first layer's backward waits until the layers after it have been reduced."""

    def script(run):
        def await_bucket(grad):
            (operation,) = operations
            deadline = time.monotonic() + 60
            while not operation.is_done:
                assert time.monotonic() < deadline
                time.sleep(0.001)
            assert operation.error is None and run.model[0].weight.grad is None
            operations.clear()

        def forward(x):
            hidden = run.model[0](x)
            if run.ranks:
                hidden.register_hook(await_bucket)
            return run.model[1:](hidden)

        optimizer = run.optimizer()
        run.train(optimizer, [0])
        run.train(optimizer, range(1, 6), forward)

    with watching_submissions() as operations:
        assert compare(script, wide) == 6


@pytest.mark.ranks(3)
@pytest.mark.transports("gloo")
def test_between_hosts_a_bucket_is_reduced_before_backward_ends():
    train_and_await_a_bucket_inside_backward()


@as_on_a_device
def test_on_a_device_a_bucket_is_reduced_before_backward_ends():
    train_and_await_a_bucket_inside_backward()


@as_on_a_device
def test_on_a_device_buckets_stop_when_the_job_gets_another_process_set():
    def script(run):
        optimizer = run.optimizer()
        run.train(optimizer, range(4))
        if run.ranks:
            assert len(operations) == 3
            hvd.add_process_set([0])
        run.train(optimizer, range(4, 8))

    with watching_submissions() as operations:
        compare(script, wide)
    assert len(operations) == 4  # The plan in force is seen through once, when backward() has ended.


@as_on_a_device
def test_on_a_device_no_bucket_leaves_beside_torch_distributed():
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with watching_submissions() as operations:
            compare(lambda run: run.train(run.optimizer(), range(4)), wide)
    finally:
        torch.distributed.destroy_process_group()
    assert not operations


@as_on_a_device
def test_a_bucket_waits_for_a_gradient_from_another_stream():
    side, main, last = parameters = leaf(0), leaf(0), leaf(0)
    with forced_overlap(in_pairs) as sent, fake_streams.simulated() as device:
        optimizer = descend(*parameters)
        step(optimizer, lambda: 0 * last + 0 * main + 0 * side)
        optimizer.zero_grad()
        caller, second = device.current_stream(), fake_streams.Stream("second")

        # As autograd does on a GPU: a node runs on the stream of its forward pass, and all meet at the end.
        def switch(leaving, entering):
            if leaving is not None:
                entering.clock |= leaving.clock
            device._thread.stream = entering

        side.register_hook(lambda grad: switch(caller, second) or grad.clone())
        side.register_post_accumulate_grad_hook(lambda _: switch(None, caller))
        last.register_hook(lambda _: sent.append("last") or switch(second, caller))
        (1 * last + 2 * main + hvd.rank() * side).backward()
    assert sent[1:] == ["last"]
    assert [problem for problem in device.problems if "races" in problem] == []
    assert_values(side.grad, [0.5])


@on_two_ranks
def test_backward_inside_autocast_with_another_16_bit_compression():
    weight = leaf(0)
    with forced_overlap():
        optimizer = planned(weight, compression=hvd.Compression.fp16)
        with torch.autocast("cpu", torch.bfloat16):
            step(optimizer, lambda: weight * hvd.rank())
    assert_values(weight, [-0.5])


@on_two_ranks
def test_compiled_autograd_goes_without_buckets():
    weight = leaf(0)
    with forced_overlap() as sent, torch._dynamo.config.patch(compiled_autograd=True):
        optimizer = descend(weight)
        backward = torch.compile(lambda loss: loss.backward(), backend="eager")
        for _ in range(3):
            optimizer.zero_grad()
            backward(weight * hvd.rank())
            optimizer.step()
    assert sent == []
    assert_values(weight, [-1.5])


@on_two_ranks
def test_on_one_host_s_cpu_nothing_leaves_early():
    with watching_submissions() as operations:
        compare(make_model=wide)
    assert operations == []


@on_two_ranks
def test_a_regular_gradient_travels_once():
    compression = mock.Mock(wraps=hvd.Compression.fp16)
    a, b = leaf(0), leaf(0)
    with forced_overlap() as sent:
        optimizer = planned(a, b, compression=compression)
        compression.reset_mock(), sent.clear()
        step(optimizer, lambda: (a + 2 * b) * hvd.rank())
    assert (len(sent), compression.compress.call_count, compression.decompress.call_count) == (2, 2, 2)
    assert_values(torch.cat([a, b]), [-0.5, -1])


@on_two_ranks
def test_only_the_last_pass_of_an_accumulation_sends():
    weight = leaf(0)
    with forced_overlap() as sent:
        optimizer = planned(weight)
        optimizer.set_backward_passes_per_step(3)
        sent.clear()
        for expected in (0, 0, 1):
            (weight * hvd.rank()).backward()
            assert len(sent) == expected
    assert_values(weight.grad, [1.5])


@on_two_ranks
def test_the_plan_follows_the_script():
    a, b = leaf(0), leaf(0)
    with forced_overlap() as sent:
        optimizer = descend(a, b)
        for loss, buckets in ((lambda: a + b, 2), (lambda: a + b if hvd.rank() else a, 1), (lambda: a + b, 2)):
            for _ in range(2 * _overlap._REVIEW_EVERY + 1):
                sent.clear()
                step(optimizer, loss)
            assert len(sent) == buckets


@on_two_ranks
@pytest.mark.parametrize(
    "edit", ["own hook, through data", "later, in place", "later, replaced", "later, new data", "second arrival"]
)
def test_a_gradient_that_changes_after_its_hook(edit):
    weight, other = leaf(0), leaf(0)
    with forced_overlap() as sent:
        planned(other, weight)
        hidden, factor = other * 1, 1 + 2 * hvd.rank()

        def triple(_):
            if edit == "later, replaced":
                weight.grad = weight.grad * factor
            elif edit == "later, new data":
                weight.grad.data = weight.grad.data * factor
            else:
                (weight.grad.data if "data" in edit else weight.grad).mul_(factor)

        if edit == "second arrival":
            hidden = checkpoint(lambda x: x + weight * (factor - 1), hidden, use_reentrant=True)
            loss = checkpoint(lambda x: x + weight, hidden, use_reentrant=True)
        else:
            weight.register_post_accumulate_grad_hook(triple) if "own" in edit else hidden.register_hook(triple)
            loss = hidden + weight * 1
        other.register_hook(lambda _: sent.append("other"))
        sent.clear()
        loss.backward()
    assert sent[1] == "other"
    assert_values(weight.grad, [2])


@on_two_ranks
@pytest.mark.parametrize("goes_on_with", ["step", "backward"])
def test_what_a_failed_backward_sent_is_void(goes_on_with):
    weight, other = leaf(0), leaf(0)
    with forced_overlap() as sent:
        optimizer = planned(other, weight)
        hidden = other * 1
        hidden.register_hook(lambda _: 1 // 0)
        sent.clear()
        with pytest.raises(ZeroDivisionError):
            (hidden + weight * 100).backward()
        assert len(sent) == 1
        weight.grad.data.fill_(hvd.rank())
        optimizer.step() if goes_on_with == "step" else other.backward()
    assert_values(weight.grad, [0.5])


@on_two_ranks
def test_gradients_that_share_memory_on_one_rank():
    a, b, summed = parameters = [nn.Parameter(torch.zeros(4)) for _ in range(3)]
    weights = torch.arange(4.0)
    with forced_overlap():
        planned(*parameters, op=hvd.Sum)
        if hvd.rank() == 0:
            (((a.view(-1, 1) + b.view(-1, 1)).view(-1) * weights).sum() + summed.sum()).backward()
        else:
            ((a + 2 * b + summed) * weights).sum().backward()
    torch.testing.assert_close([a.grad, b.grad, summed.grad], [2 * weights, 3 * weights, weights + 1])


@pytest.mark.ranks(2, 3)
def test_sync_batch_norm_between_buckets():
    def script(run):
        if run.ranks:
            run.model[1] = hvd.SyncBatchNorm(6).double()
        run.train()

    with forced_overlap() as sent:
        compare(script, lambda: nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2)).double())
    assert len(sent) == 4 * 6


@on_two_ranks
def test_one_rank_may_go_on_with_a_copy_of_the_optimizer():
    weight = leaf(0)
    with forced_overlap():
        optimizer = planned(weight)
        if hvd.rank():
            weight, optimizer = copy.deepcopy((weight, optimizer))
        for _ in range(6):
            step(optimizer, lambda: weight * hvd.rank())
    assert_values(weight, [-3])


@on_two_ranks
def test_a_bucket_from_a_call_that_failed_on_one_rank_is_not_mixed_into_the_next_step():
    weight = leaf(0)
    with forced_overlap():
        optimizer = planned(weight)
        # Only ranks with no other thread get an error for a deadlock, and torch.compile leaves one in the pool's.
        alone = mock.patch("halay._engine.engine._is_only_thread", return_value=True)
        with alone, pytest.raises(hvd.MismatchError, match="wait for each other"):
            weight.grad = leaf(100).detach()
            hvd.barrier() if hvd.rank() else optimizer.step()
        for _ in range(2):
            step(optimizer, lambda: weight * hvd.rank())
    assert_values(weight, [-1])


@on_two_ranks
def test_a_compressor_that_raises_on_one_rank_fails_the_step_on_all():
    compression, weight = mock.Mock(wraps=hvd.Compression.fp16), leaf(0)
    with forced_overlap():
        optimizer = planned(weight, compression=compression)
        compression.compress.side_effect = OverflowError("too large") if hvd.rank() else None
        with pytest.raises(OverflowError if hvd.rank() else hvd.MismatchError, match="too large"):
            step(optimizer, lambda: weight * 100)
        compression.compress.side_effect = None
        step(optimizer, lambda: weight * hvd.rank())
    assert_values(weight, [-0.5])


@on_two_ranks
def test_a_rank_that_leaves_while_buckets_wait_is_reported_by_step():
    weight = leaf(0)
    with forced_overlap():
        optimizer = planned(weight)
        if hvd.rank() == 0:
            weight.backward()
            with pytest.raises(hvd.HorovodInternalError, match="rank 1"):
                optimizer.step()
            assert_values(weight, [0])


@on_two_ranks
def test_the_bucket_of_a_lone_backward_is_no_stall():
    hvd.shutdown()
    with mock.patch.dict(os.environ, HOROVOD_STALL_SHUTDOWN_TIME_SECONDS="3"):
        hvd.init()
    weight = leaf(0)
    with forced_overlap(), warnings.catch_warnings(action="ignore"):
        optimizer = planned(weight)
        if hvd.rank() == 0:
            weight.backward()
        hvd.barrier()
        time.sleep(3.5)
        step(optimizer, lambda: weight * hvd.rank())
    assert_values(weight, [-0.5])


@on_two_ranks
def test_a_join_through_another_binding_ends_what_was_in_flight():
    weight = leaf(0)
    with forced_overlap(), warnings.catch_warnings(action="ignore"):
        optimizer = planned(weight)
        if hvd.rank() == 0:
            (weight * 100).backward()
        hvd.barrier()
        halay.numpy.join()
        step(optimizer, lambda: weight * hvd.rank())
    assert_values(weight, [-0.5])
