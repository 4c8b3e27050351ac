"""Ranks that die or leave while a device works."""

import gc
import os
import threading
from unittest import mock

import psutil
import pytest
import torch

import halay.torch as hvd
from halay._transport.devices.streams import OwnStreams
from halay._transport.torch_group import TorchGroup
from tests.devices.path import ENVIRONMENT, on_device_path
from tests.engine.test_faults import shielded
from tests.launch import jobs


def run_job(code):
    return jobs.run("-np", "2", *shielded(code), env=jobs.clean_environment(**ENVIRONMENT))


def test_a_peer_that_dies_inside_the_back_end_is_named():
    result = run_job("""
        import torch, halay.torch as hvd
        from halay._transport.torch_group import TorchGroup
        hvd.init()
        hvd.allreduce(torch.ones(1))
        if rank == 1:
            if os.fork() == 0:  # A data loader's worker, which keeps the connections open.
                time.sleep(60)
            TorchGroup.allreduce = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        hvd.allreduce(torch.ones(1), name="w")
    """)
    assert b'allreduce "w": rank 1 (' in result.stderr and b"died while rank 0" in result.stderr


def test_a_host_that_waits_for_its_device_gets_free_when_a_peer_dies():
    """As on a GPU, the call returns at once, and its kernel runs until the back end is aborted."""
    result = run_job("""
        import threading, torch, halay.torch as hvd
        from unittest import mock
        from halay._transport.torch_group import TorchGroup
        hvd.init()
        hvd.allreduce(torch.ones(1))
        kernel_ended = threading.Event()
        TorchGroup.allreduce, TorchGroup.abort = mock.Mock(), lambda _: kernel_ended.set()
        torch.cpu.Event.query = lambda _: kernel_ended.is_set()
        hvd.allreduce(torch.ones(1))
        hvd.barrier()
        if rank == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        kernel_ended.wait()
        hvd.allreduce(torch.ones(1), name="next")
    """)
    assert b"gloo is aborted. Its unfinished collectives give invalid results" in result.stderr
    assert b'allreduce "next": rank 1 (' in result.stderr and b"died while rank 0" in result.stderr


@on_device_path(2)
@pytest.mark.transports("memory")
def test_a_peer_that_leaves_lets_the_launched_work_finish():
    hvd.allreduce(torch.ones(1))
    hvd.shutdown()
    looks, endings = [], []

    def is_idle(_):
        looks.append(None)
        return len(looks) > 20

    with (
        mock.patch.object(OwnStreams, "is_idle", is_idle),
        mock.patch.object(TorchGroup, "abort", lambda _: endings.append("abort")),
        mock.patch.object(TorchGroup, "shut_down", lambda _: endings.append(len(looks))),
    ):
        hvd.init()
        hvd.allreduce(torch.ones(1))
        hvd.shutdown()
    assert endings == [21]


@on_device_path(2)
def test_shutdown_frees_the_back_end():
    def in_use():
        hvd.init()
        hvd.allreduce_async(torch.ones(1))()
        hvd.shutdown()
        gc.collect()
        return psutil.Process().num_fds(), threading.active_count()

    before = in_use()
    after = [in_use() for _ in range(4)][-1]
    assert after[0] <= before[0] and after[1] <= before[1]


@on_device_path(2)
def test_a_forked_child_leaves_the_back_end_alone():
    hvd.allreduce(torch.ones(1))
    if (child := os.fork()) == 0:
        gc.collect()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 2
