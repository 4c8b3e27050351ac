"""Random sequences of calls give the same values on "gloo" and on "halay"."""

import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from tests.c10d.groups import default_group

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8]
ARITHMETIC = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
BITWISE = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]


class Draw:
    """One call's random choices. `shared` is the same on every rank, and the values are each rank's own."""

    def __init__(self, seed, groups):
        self.shared = shared = random.Random(seed)
        self.group = shared.choice(groups)
        self.dtype = shared.choice(DTYPES)
        self.op = shared.choice(ARITHMETIC + BITWISE * (not self.dtype.is_floating_point))
        self.shape = shared.choice([(1,), (7,), (3, 5), (2, 1, 4), (1000,), (70_001,)])
        self.how = {"group": self.group, "async_op": shared.random() < 0.5}
        self.call = shared.choice(CALLS)
        self.is_member = self.group is not dist.GroupMember.NON_GROUP_MEMBER
        self._own = torch.Generator().manual_seed(seed * 100 + dist.get_rank())
        if self.is_member:
            self.ranks = dist.get_process_group_ranks(self.group)
            self.size, self.me = len(self.ranks), dist.get_rank(self.group)
            self.root = shared.choice(self.ranks)
            self.is_root = self.root == dist.get_rank()

    def tensor(self, rows=None):
        """Whole numbers so small that no order of addition rounds them."""
        shape = self.shape if rows is None else (rows, *self.shape[1:])
        return torch.randint(0, 4, shape, generator=self._own).to(self.dtype)

    def list(self):
        return [self.tensor() for _ in self.ranks]

    def stacked(self):
        return self.tensor(self.size * self.shape[0])


def all_reduce(d):
    return (x := d.tensor()), dist.all_reduce(x, d.op, **d.how)


def all_reduce_coalesced(d):
    return (xs := d.list()), dist.all_reduce_coalesced(xs, d.op, **d.how)


def reduce(d):
    work = dist.reduce(x := d.tensor(), d.root, d.op, **d.how)
    return x if d.is_root else None, work  # Gloo leaves partial results in the other ranks' tensors.


def broadcast(d):
    return (x := d.tensor()), dist.broadcast(x, d.root, **d.how)


def all_gather(d):
    return (xs := d.list()), dist.all_gather(xs, d.tensor(), **d.how)


def all_gather_single(d):
    return (x := d.stacked()), dist.all_gather_single(x, d.tensor(), **d.how)


def gather(d):
    return (xs := d.list() if d.is_root else None), dist.gather(d.tensor(), xs, d.root, **d.how)


def scatter(d):
    return (x := d.tensor()), dist.scatter(x, d.list() if d.is_root else None, d.root, **d.how)


def reduce_scatter(d):
    return (x := d.tensor()), dist.reduce_scatter(x, d.list(), d.op, **d.how)


def reduce_scatter_single(d):
    return (x := d.tensor()), dist.reduce_scatter_single(x, d.stacked(), d.op, **d.how)


def all_to_all_single(d):
    table = [[d.shared.randrange(4) for _ in d.ranks] for _ in d.ranks]
    sent, received = table[d.me], [row[d.me] for row in table]
    return (x := d.tensor(sum(received))), dist.all_to_all_single(x, d.tensor(sum(sent)), received, sent, **d.how)


def pass_round_a_ring(d):
    x, tag, after, before = d.tensor(), d.shared.randrange(3), d.ranks[(d.me + 1) % d.size], d.ranks[d.me - 1]
    calls = [dist.P2POp(dist.isend, d.tensor(), after, d.group, tag), dist.P2POp(dist.irecv, x, before, d.group, tag)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    return x, None


def objects(d):
    dist.all_gather_object(gathered := [None] * d.size, d.tensor(2), d.group)
    return gathered, dist.barrier(**d.how)


CALLS = [
    *(all_reduce, all_reduce_coalesced, reduce, broadcast, all_gather, all_gather_single, gather, scatter),
    *(reduce_scatter, reduce_scatter_single, all_to_all_single, pass_round_a_ring, objects),
]


def play(backend, seeds):
    """Asynchronous calls stay in flight while later ones are made."""
    everyone = list(range(dist.get_world_size()))
    groups = [dist.new_group(ranks, backend=backend) for ranks in (everyone, everyone[1:], everyone[::2])]
    results, works = {}, []
    for seed in seeds:
        if (draw := Draw(seed, groups)).is_member:
            results[f"{draw.call.__name__} with seed {seed}"], work = draw.call(draw)
            works += filter(None, [work])
    for work in works:
        work.wait()
    return results


def compare(folder, seeds):
    with default_group(folder):
        ours, gloos = play("halay", seeds), play("gloo", seeds)
        dist.barrier()
    assert {name.split()[0] for name in ours} == {call.__name__ for call in CALLS}
    torch.testing.assert_close(ours, gloos, rtol=0, atol=0)


@pytest.mark.ranks(3, environments={"loopback": {"GLOO_SOCKET_IFNAME": "lo"}})
def test_random_calls(tmp_path):
    compare(tmp_path, range(200))


@pytest.mark.slow
@pytest.mark.transports("memory", "gloo")
@pytest.mark.ranks(4)
def test_many_random_calls(tmp_path):
    compare(tmp_path, range(1000, 2000))
