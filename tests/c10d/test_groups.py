"""Making, using and destroying groups."""

import os
import threading

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import halay.torch as hvd
from tests.c10d.groups import default_group


def total(value, group=None):
    dist.all_reduce(tensor := torch.tensor([value]), group=group)
    return tensor.item()


@pytest.mark.transports("memory", "gloo")
@pytest.mark.ranks(3)
def test_subgroups_overlap_and_keep_the_jobs_ranks(tmp_path):
    with default_group(tmp_path) as (rank, _):
        members = [[0, 1], [1, 2], [0, 2], [0, 2], [1]]
        groups = [(dist.new_group(ranks), ranks) for ranks in members]
        own = [(group, ranks) for group, ranks in groups if rank in ranks]
        tensors = [torch.tensor([rank]) for _ in own]
        calls = [(tensor, ranks[-1], group) for tensor, (group, ranks) in zip(tensors, own, strict=True)]
        for work in [dist.broadcast(*call, async_op=True) for call in calls[:: -1 if rank else 1]]:
            work.wait()
        assert [tensor.item() for tensor in tensors] == [ranks[-1] for _, ranks in own]
        for group, ranks in own:
            assert dist.get_backend(group) == "halay" and total(2**rank, group) == sum(2**r for r in ranks)
            dist.destroy_process_group(group)
        assert total(1) == 3


@pytest.mark.ranks(3)
def test_a_group_in_another_order_that_only_its_members_make(tmp_path):
    with default_group(tmp_path) as (rank, _):
        if rank != 1:
            group = dist.new_group([2, 0], use_local_synchronization=True, sort_ranks=False)
            dist.all_gather_single(order := torch.zeros(2), torch.tensor([float(rank)]), group)
            dist.broadcast(root := torch.tensor([rank]), 2, group)
            assert (order.tolist(), root.item()) == ([2, 0], 2)
        dist.barrier()


@pytest.mark.ranks(4)
def test_a_device_mesh(tmp_path):
    with default_group(tmp_path) as (rank, _):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
        assert total(2**rank, mesh.get_group("rows")) == (5, 10)[rank % 2]
        assert total(2**rank, mesh.get_group("columns")) == (3, 12)[rank // 2]
        assert dist.get_backend(mesh.get_group("rows")) == "halay"


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("default", "other"), [("gloo", "halay"), ("halay", "gloo"), ("cpu:halay", None)])
def test_beside_another_back_end_and_horovods_api(tmp_path, default, other):
    with default_group(tmp_path, default):
        group = dist.new_group(backend=other)
        assert (total(1), total(2, group), hvd.allreduce(torch.ones(1), op=hvd.Sum)) == (2, 4, 2)


@pytest.mark.ranks(2)
def test_a_group_can_be_made_again_in_the_same_store_and_leaves_nothing_behind(tmp_path):
    store, used = dist.FileStore(str(tmp_path / "store"), -1), []
    for turn in range(4):
        dist.init_process_group("halay", store=store, rank=hvd.rank(), world_size=2)
        dist.new_group([0, 1])
        dist.all_reduce(tensor := torch.tensor([turn]), async_op=True)
        dist.destroy_process_group()
        assert tensor == 2 * turn
        used.append((psutil.Process().num_fds(), threading.active_count()))
    assert used[-1] == used[1]


@pytest.mark.ranks(2)
def test_a_callback_may_destroy_its_group(tmp_path):
    with default_group(tmp_path) as (rank, _):
        group = dist.new_group()
        if rank:
            dist.barrier()  # So that the call cannot end before rank 0 has attached its callback.
        future = dist.barrier(group, async_op=True).get_future().then(lambda _: dist.destroy_process_group(group))
        if not rank:
            dist.barrier()
        future.wait()
        assert total(1) == 2


@pytest.mark.ranks(2)
def test_a_forked_child_cannot_use_the_group_and_does_it_no_harm(tmp_path):
    with default_group(tmp_path):
        if not (child := os.fork()):
            try:
                dist.barrier()
            except RuntimeError as error:
                dist.destroy_process_group()
                os._exit("was forked" in str(error))
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
        assert total(1) == 2


@pytest.mark.ranks(3, environments={"loopback": {"GLOO_SOCKET_IFNAME": "lo"}})
def test_a_script_that_names_other_back_ends_is_left_alone(tmp_path):
    """torch picks the default among "device:name" pairs by looking at the first plug-in."""
    hidden = {name: dist.Backend._plugins.pop(name) for name in list(dist.Backend._plugins) if name != "HALAY"}
    try:
        with default_group(tmp_path, "cpu:gloo"):
            assert dist.group.WORLD.name() == "gloo"
            dist.barrier()  # Gloo fails a rank that is still connecting when another closes.
    finally:
        dist.Backend._plugins.update(hidden)


@pytest.mark.ranks(2)
def test_a_destroyed_group_lets_go_of_its_file(tmp_path):
    """A store that closed any later would remove the file of a new group with the same path."""
    dist.init_process_group("halay", f"file://{tmp_path}/store", rank=hvd.rank(), world_size=2)
    dist.destroy_process_group()
    hvd.barrier()
    assert not (tmp_path / "store").exists()


@pytest.mark.ranks(2)
def test_an_idle_group_has_no_thread(tmp_path):
    """Megatron makes dozens."""
    with default_group(tmp_path):
        before = set(threading.enumerate())
        assert total(1, dist.new_group()) == 2
        assert set(threading.enumerate()) <= before
