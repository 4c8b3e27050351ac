"""send and recv, as torch.distributed has them. tests/messages tests what carries them."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from halay._errors import HorovodInternalError, MismatchError
from tests.c10d.groups import assert_equal, default_group, values


@pytest.mark.transports("memory", "gloo")
@pytest.mark.ranks(3)
def test_tags_and_any_source(tmp_path):
    with default_group(tmp_path) as (rank, _):
        group = dist.new_group([1, 2])
        if rank:
            works = [dist.isend(values(10 * rank + tag), 0, tag=tag) for tag in (1, 2)]
            assert all(work.wait() for work in works)
        else:
            for tag in (2, 1):
                received = {dist.recv(tensor, tag=tag): tensor for tensor in torch.zeros(2, 6)}
                assert_equal(received, {sender: values(10 * sender + tag) for sender in (1, 2)})
        if rank == 2:
            dist.send(values(0).view(2, 3).T, 1, group)
            dist.send_object_list([{"a": 1}], 1, group)
        elif rank == 1:
            tensor, objects = torch.zeros(2, 3).T, [None]
            assert dist.recv(tensor, group=group) == 2
            assert_equal(tensor.T.ravel(), values(0))
            assert dist.recv_object_list(objects, 2, group) == 2 and objects == [{"a": 1}]


@pytest.mark.transports("memory", "gloo")
@pytest.mark.ranks(2)
def test_a_large_exchange_in_both_directions(tmp_path):
    with default_group(tmp_path) as (rank, _):
        own, theirs, peer = values(rank, 8_000_000), values(1 - rank, 8_000_000), 1 - rank
        dist.send(own, peer)
        dist.recv(tensor := torch.zeros_like(own), peer)
        assert torch.equal(tensor, theirs)
        works = dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, own, peer), dist.P2POp(dist.irecv, tensor.zero_(), peer)]
        )
        assert torch.equal(works[1].get_future().wait()[0], theirs) and works[0].wait()
        dist.barrier()
        assert dist.isend(own, peer).wait(timedelta(seconds=30))
        dist.recv(tensor.zero_(), peer)
        assert torch.equal(tensor, theirs)


@pytest.mark.ranks(2, environments={"device": {"HALAY_DEVICE_BACKENDS": "cpu:gloo"}})
def test_a_devices_tensors_go_through_host_memory(tmp_path):
    with default_group(tmp_path) as (rank, _):
        tensor = values(rank)
        dist.recv(tensor, 0) if rank else dist.send(tensor, 1)
        assert_equal(tensor, values(0))


@pytest.mark.ranks(2)
def test_a_message_that_does_not_fit_raises_on_both_sides(tmp_path):
    with default_group(tmp_path) as (rank, _):
        with pytest.raises(MismatchError, match=r"(?s)send.*recv|recv.*send"):
            dist.recv(torch.zeros(5), 0) if rank else dist.send(torch.zeros(4), 1)
        with pytest.raises(ValueError, match="only ranks 0 to 1"):
            dist.send(torch.zeros(1), group_dst=2)
        dist.barrier()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", [dist.isend, dist.irecv], ids=["send", "recv"])
def test_an_unmatched_message_respects_the_time_out(tmp_path, call):
    with default_group(tmp_path) as (rank, _):
        group = dist.new_group()
        if rank == 0:
            with pytest.raises(HorovodInternalError, match=r"within its time-out of 0.05 s"):
                call(torch.zeros(1), 1, group).wait(timedelta(seconds=0.05))
            group.set_timeout(timedelta(seconds=0.3))
            with pytest.raises(HorovodInternalError, match=r"has waited \d+ s for rank 1 .*`timeout`"):
                call(torch.zeros(1), 1, group, tag=1).wait()
        dist.barrier()
