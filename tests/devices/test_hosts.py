"""The ranks of several hosts form one group of the back end."""

import threading
from unittest import mock

import pytest
import torch

import halay.torch as hvd
from halay._transport.torch_group import TorchGroup
from tests.devices.path import launches, on_device_path
from tests.torch import test_tensors, training

pytestmark = [on_device_path(3), pytest.mark.transports("gloo")]


@pytest.mark.slow
def test_values_and_training():
    with launches() as names:
        test_tensors.test_every_dtype_and_op()
        training.compare()
    assert set(names) == {"allreduce", "broadcast", "allgather_into", "reducescatter"}


def test_every_host_learns_without_a_call_that_a_rank_left_in_good_order():
    has_shut_down = threading.Event()
    with mock.patch.object(TorchGroup, "shut_down", lambda _: has_shut_down.set()):
        hvd.allreduce(torch.ones(1))
        if hvd.rank() == hvd.size() - 1:
            hvd.shutdown()
        assert has_shut_down.wait(30)
