"""The choice between a back end and host memory, and what a back end is asked to do."""

import contextlib
import types
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import halay.numpy as host
import halay.torch as hvd
from halay._transport.devices import backends
from halay._transport.devices.backends import Offer, find_obstacle
from halay._transport.torch_group import connect_gloo
from halay.torch import _tensors
from tests.devices.path import launches, needs_gpu, on_device_path, own_device, restarted
from tests.torch import test_broadcast_state, test_tensors
from tests.torch.training import assert_same, assert_values

# The stand-in connects over loopback.
on_one_host = pytest.mark.transports("memory")

NCCL_DTYPES = {
    *(torch.int8, torch.uint8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}


class LikeNccl:
    """Gloo, taking only what NCCL takes, and connecting on first use as it does."""

    def __init__(self, store, rank, size, *_):
        self._place, self._gloo = (store, rank, size), None

    def __getattr__(self, name):
        if name not in ("allreduce", "broadcast", "_allgather_base", "_reduce_scatter_base", "alltoall_base", "abort"):
            raise AttributeError(name)

        def call(*arguments):
            for tensor in torch.utils._pytree.tree_leaves(arguments):
                assert not torch.is_tensor(tensor) or (tensor.dtype in NCCL_DTYPES and tensor.is_contiguous())
            self._gloo = self._gloo or connect_gloo(*self._place, "127.0.0.1")._backend
            return getattr(self._gloo, name)(*arguments)

        return call

    Options = types.SimpleNamespace


@contextlib.contextmanager
def with_nccl(backend=LikeNccl):
    with (
        mock.patch.object(dist, "ProcessGroupNCCL", backend, create=True),
        mock.patch.object(backends, "has_backend", return_value=True),
        restarted(HALAY_DEVICE_BACKENDS="cpu:nccl") as notices,
    ):
        yield notices


def test_the_obstacles():
    def obstacle(*offers):
        return find_obstacle([Offer(*offer) for offer in offers], [4, 5, 7][: len(offers)])

    assert obstacle(("nccl", True, "a"), ("nccl", True, "b")) is None
    assert obstacle(("gloo", True, ""), ("gloo", True, "")) is None
    assert "ranks 4, 7 use the same device" in obstacle(("nccl", True, "a"), ("nccl", True, "b"), ("nccl", True, "a"))
    assert "no nccl back end on rank 5" in obstacle(("nccl", True, "a"), ("nccl", False, "b"))
    assert "rank 4 asks for nccl and rank 5 for host" in obstacle(("nccl", True, "a"), ("host", False, "b"))


@on_device_path(2)
@on_one_host
def test_nccl_is_given_only_what_it_takes():
    with with_nccl() as notices, launches() as names:
        test_tensors.test_every_dtype_and_op()
        test_tensors.test_float8_moves_but_is_not_reduced()
    assert set(names) == {"allreduce", "broadcast", "allgather_into", "reducescatter", "alltoall"}
    assert not notices


@on_device_path(2)
@pytest.mark.parametrize("is_extended", [False, True])
@on_one_host
def test_a_registered_back_end_carries_the_tensors(is_extended):
    def from_options(options, _):
        return LikeNccl(options.store, options.group_rank, options.group_size)

    name = f"vendor{is_extended:d}"
    dist.Backend.register_backend(name, from_options if is_extended else LikeNccl, is_extended, devices=["cpu"])
    with restarted(HALAY_DEVICE_BACKENDS=f"cpu:{name}"), launches() as names:
        assert_values(hvd.allreduce(torch.tensor([1.0 + hvd.rank()])), [1.5])
    assert names == ["allreduce"]


@on_device_path(2)
@pytest.mark.parametrize("reason", ["no absent back end on ranks 0, 1", "ranks 0, 1 use the same device"])
def test_host_memory_serves_where_the_back_end_cannot_and_that_is_said_once(reason):
    backend = "absent" if "absent" in reason else "gloo"
    with (
        mock.patch.object(backends, "identify", return_value="GPU-1"),
        restarted(HALAY_DEVICE_BACKENDS=f"cpu:{backend}") as notices,
        launches() as names,
    ):
        test_tensors.test_every_dtype_and_op()
        test_tensors.test_elements_pair_by_index_whatever_one_rank_s_layout("gaps")
        test_broadcast_state.test_broadcast_parameters("state_dict")
        test_tensors.test_a_joined_rank_counts_as_zero()
        hvd.shutdown()
        hvd.init()
        hvd.allreduce(torch.ones(1))
    assert not names
    assert [reason in notice for notice in notices] == [True] * (hvd.rank() == 0)


@on_device_path(2)
def test_a_device_against_host_memory_is_a_mismatch():
    expected = r'"x": rank 0 .* has a tensor in host memory, rank 1 .* has a tensor on a cpu device'
    with pytest.raises(hvd.MismatchError, match=expected):
        hvd.allreduce(torch.ones(2), name="x") if hvd.rank() else host.allreduce(np.ones(2, np.float32), name="x")
    assert hvd.allreduce(torch.tensor(1), op=hvd.Sum) == 2


@on_device_path(2)
def test_one_call_may_hold_tensors_of_the_host_and_of_a_device():
    address = _tensors.adapter.address

    def integers_are_on_the_host(tensor, writable=False):
        found = address(tensor, writable)
        return found if tensor.is_floating_point() else found.memory

    def tensors(rank):
        return [torch.tensor([rank + 1.0, 0]), torch.tensor([rank + 2, 0]), torch.tensor([rank + 3.0, 0])]

    rank, sums = hvd.rank(), [a + b for a, b in zip(tensors(0), tensors(1), strict=True)]
    with mock.patch.object(_tensors.adapter, "address", integers_are_on_the_host), launches() as names:
        assert_same(hvd.grouped_allreduce(tensors(rank), op=hvd.Sum), sums)
        assert_same(hvd.grouped_reducescatter(tensors(rank), op=hvd.Sum), [x[rank : rank + 1] for x in sums])
        assert_same(hvd.grouped_allgather(tensors(rank)), list(map(torch.cat, zip(*map(tensors, (0, 1)), strict=True))))
    assert names == ["allreduce", *["reducescatter"] * 2, *["allgather_into"] * 2]


@on_device_path(2)
@on_one_host
def test_a_back_end_that_cannot_connect_ends_the_call_on_every_rank():
    class Failing(LikeNccl):
        def __init__(self, store, rank, *rest):
            if rank == 1:
                raise RuntimeError("unhandled system error")
            super().__init__(store, rank, *rest)

    expected = "unhandled system error\n.*cpu:host" if hvd.rank() else r"^allreduce #1: rank 1 .* failed inside"
    with with_nccl(Failing), pytest.raises(hvd.HorovodInternalError, match=expected):
        hvd.allreduce(torch.ones(1))


@needs_gpu
@on_device_path(1, 2)
def test_gpus_use_nccl_unless_they_are_shared():
    with restarted() as notices, launches() as names:
        assert hvd.allreduce(torch.ones(1, device=own_device("cuda")), op=hvd.Sum) == hvd.size()
    is_shared = hvd.size() > torch.cuda.device_count()
    assert (names, len(notices)) == (([], hvd.rank() == 0) if is_shared else (["allreduce"], 0))
