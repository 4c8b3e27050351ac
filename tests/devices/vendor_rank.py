"""A rank that uses the vendor's device: through Halay, and through `torch.distributed` with the vendor's back end."""

import torch
import torch.distributed as dist

import halay.torch as hvd
from tests.devices import vendor


def values_of(rank, dtype):
    return (torch.arange(6).view(3, 2) + 10 * rank).to(dtype)


def check(result, expected):
    assert result.device.type == vendor.DEVICE
    torch.testing.assert_close(result.cpu(), expected)


def collectives(rank, dtype):
    everyones = [values_of(each, dtype) for each in range(2)]
    mine = everyones[rank].to(vendor.DEVICE)
    check(hvd.allreduce(mine, op=hvd.Sum), sum(everyones))
    check(hvd.allreduce(mine.t(), op=hvd.Max), everyones[1].t())
    for result, expected in zip(
        hvd.grouped_allreduce([mine, mine[0]]), (everyones[0] + 5, everyones[0][0] + 5), strict=True
    ):
        check(result, expected)
    check(hvd.synchronize(hvd.broadcast_async(mine, 1)), everyones[1])
    check(hvd.allgather(mine[rank:]), torch.cat([everyones[0], everyones[1][1:]]))
    check(hvd.reducescatter(mine, op=hvd.Sum), sum(everyones).split(2)[rank])
    check(hvd.alltoall(mine[:2]), torch.stack([each[rank] for each in everyones]))


def training(rank):
    def train(device, rows, wrap):
        weight = torch.nn.Parameter(torch.ones(2).to(device))
        optimizer = wrap(torch.optim.SGD([weight], lr=0.001, foreach=False), named_parameters=[("weight", weight)])
        for _ in range(3):
            optimizer.zero_grad()
            (rows.to(device) * weight).square().mean().backward()
            optimizer.step()
        return weight.detach()

    rows = [values_of(each, torch.float32) for each in range(2)]
    alone = train("cpu", torch.cat(rows), lambda optimizer, **_: optimizer)
    check(train(vendor.DEVICE, rows[rank], hvd.DistributedOptimizer), alone)


def main():
    hvd.init()
    for dtype in (torch.float32, torch.float16, torch.int64):
        collectives(hvd.rank(), dtype)
    print(*sorted(set(vendor.calls)))
    vendor.calls.clear()
    training(hvd.rank())
    print(*sorted(set(vendor.calls)))

    dist.init_process_group(vendor.BACKEND)
    dist.all_reduce(total := values_of(dist.get_rank(), torch.float32).to(vendor.DEVICE))
    check(total, values_of(0, torch.float32) + values_of(1, torch.float32))
    hvd.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
