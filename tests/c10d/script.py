"""A script that knows nothing of Halay but the back end's name: `script.py SCENE [ARGUMENT]`."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist


def say(text):
    os.write(1, f"rank {dist.get_rank()}: {text}\n".encode())


def total(group=None):
    dist.all_reduce(tensor := torch.tensor([dist.get_rank() + 1]), group=group)
    return tensor.item()


def twice():
    for _ in range(2):
        dist.init_process_group("halay")
        last = dist.get_world_size() - 1
        dist.all_gather_object(hosts := [None] * (last + 1), os.uname().nodename)
        token = torch.tensor([7 * (dist.get_rank() == 0)])
        if dist.get_rank() in (0, last):
            dist.recv(token, 0) if dist.get_rank() else dist.send(token, last)
        dist.broadcast(token, last)
        say(f"total {total()}, token {token.item()}, {len(set(hosts))} host(s)")
        dist.destroy_process_group()


def spawned(rank, address):
    dist.init_process_group("halay", address, world_size=2, rank=rank)
    say(f"total {total()}")


def spawn(address):
    torch.multiprocessing.spawn(spawned, (address,), nprocs=2)


def outlive(name):
    """The last rank gets this signal. Each other one then waits for it in every way."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # From the launcher.
    dist.init_process_group("halay")
    last = dist.get_world_size() - 1
    groups = [dist.new_group() for _ in range(5)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2), process_group=groups[0])
    dist.barrier()
    if dist.get_rank() == last:
        time.sleep(0.2)
        os.kill(os.getpid(), getattr(signal, name))
    waits = {
        "DDP": lambda: model(torch.ones(2)).sum().backward(),
        "blocking": lambda: total(groups[1]),
        "wait": lambda: dist.barrier(groups[2], async_op=True).wait(),
        "future": lambda: dist.barrier(groups[3], async_op=True).get_future().wait(),
        "recv": lambda: dist.recv(torch.ones(1), last, groups[4]),
        "new_group": dist.new_group,
    }
    for way, wait in waits.items():
        try:
            wait()
        except RuntimeError as error:
            say(f"{way}: {' '.join(str(error).split())}")
    say("ended well")


def outlive_the_store():
    dist.init_process_group("halay")
    if dist.get_rank() == 0:
        os._exit(0)
    try:
        time.sleep(0.3)
        dist.new_group()
    except RuntimeError as error:
        say(error)


def leave_calls_in_flight():
    dist.init_process_group("halay")
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda future: future.wait())
        dist.isend(torch.ones(1), 1)
    else:
        time.sleep(0.5)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
