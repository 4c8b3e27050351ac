"""A user's script: `script.py SCENARIO`. Each rank prints what it found as lines of JSON."""

import json
import os
import socket
import sys
import time

import numpy as np

import halay.numpy as hvd

ROWS = 12  # Divisible by every size of job in the tests.


def train(rank=0, size=1, average=lambda gradient: gradient):
    """Least squares. With the defaults it is the single-process reference."""
    random = np.random.default_rng(0)
    x, y = random.normal(size=(ROWS, 3))[rank::size], random.normal(size=ROWS)[rank::size]
    weights = np.zeros(3)
    for _ in range(5):
        weights -= 0.1 * average(x.T @ (x @ weights - y) / len(y))
    return weights.tolist()


def launchers_rank():
    names = ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "TEST_RANK", "SLURM_PROCID")
    return int(
        next(os.environ[name] for name in ("RANK",) * ("LOCAL_RANK" in os.environ) + names if name in os.environ)
    )


def report(stage, **more):
    # Large enough for the network between hosts, as small tensors travel with the requests.
    total = hvd.allreduce(np.full(300_000, hvd.rank() + 1.0), op=hvd.Sum)
    found = {
        "stage": stage,
        "process": launchers_rank(),
        "place": [hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()],
        "host": socket.gethostname(),
        "members": hvd.allgather_object(launchers_rank()),
        "total": np.unique(total).tolist(),
        "weights": train(hvd.rank(), hvd.size(), hvd.allreduce),
        "mpi": hvd.mpi_enabled(),
    }
    assert hvd.gloo_enabled() == (hvd.gloo_built() and not hvd.mpi_enabled())
    os.write(1, f"found {json.dumps(found | more)}\n".encode())


def check_set(process_set):
    if process_set.included():
        total = hvd.allreduce(np.full(300_000, float(hvd.rank())), op=hvd.Sum, process_set=process_set)
        assert (total == sum(process_set.ranks)).all()


def once():
    hvd.init()
    report("all")


def tour():
    """The whole job with process sets, then two jobs side by side, then the whole job again."""
    hvd.init(process_sets=[pair := hvd.ProcessSet([0, 1])])
    rank, size = hvd.rank(), hvd.size()
    report("all")
    check_set(pair)
    check_set(hvd.add_process_set(range(1, size)))
    hvd.shutdown()
    hvd.init(comm=list(range(rank % 2, size, 2))[::-1])
    report("halves")
    hvd.shutdown()
    hvd.init()
    report("again")


def communicators():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    half = world.Split(world.rank % 2, -world.rank)
    hvd.init(comm=world, process_sets=[mine := hvd.ProcessSet(half)])
    report("all")
    assert (mine.ranks, mine.process_set_id) == (list(range(world.rank % 2, world.size, 2)), 1 + world.rank % 2)
    check_set(mine)
    assert hvd.remove_process_set(mine)
    rest = hvd.add_process_set(hvd.ProcessSet(world.Split(0 if world.rank else MPI.UNDEFINED)))
    assert rest.ranks == list(range(1, world.size))
    check_set(rest)
    hvd.shutdown()
    for _ in range(1 + world.rank % 2):  # The halves need not call init() equally often.
        hvd.shutdown()
        hvd.init(comm=half)
    report("halves")
    hvd.shutdown()
    hvd.init()
    report("again")


def mpi4py_after_init():
    if launchers_rank() % 2:  # Horovod's documents show it with and without these lines.
        import mpi4py

        mpi4py.rc.initialize = False
    hvd.init()
    assert hvd.mpi_built() and hvd.mpi_threads_supported()
    from mpi4py import MPI

    assert MPI.COMM_WORLD.allgather(hvd.rank()) == list(range(hvd.size()))
    try:
        sys.exit(3)
    except SystemExit as caught:
        assert caught.code == 3
    report("all")
    if hvd.rank() == 0:
        time.sleep(0.5)  # The others' exit must not end it.
        os.write(1, b"saved\n")
    sys.exit(0)


def beside_torch(first):
    import torch
    import torch.distributed as dist

    steps = [hvd.init, lambda: dist.init_process_group("gloo")]
    for step in steps if first == "halay" else reversed(steps):
        step()
    dist.all_reduce(count := torch.ones(1))
    assert (dist.get_rank(), count.item()) == (hvd.rank(), hvd.size())
    report("all")
    dist.destroy_process_group()
    hvd.shutdown()
    hvd.init()
    report("again")


def restart():
    hvd.init()
    if not os.path.exists("failed"):
        hvd.barrier()
        if hvd.rank() == 1:
            open("failed", "w").close()
            os._exit(1)
        hvd.barrier()
    report("all")


def fail(how, others="sleep", starter="halay"):
    if starter == "mpi4py":
        from mpi4py import MPI  # noqa: F401
    if how != "absent" or launchers_rank() != 1:
        hvd.init()
        hvd.barrier()
    if launchers_rank() == 1:
        {"raise": lambda: 1 / 0, "exit": lambda: sys.exit(7), "kill": lambda: os.kill(os.getpid(), 9)}.get(how, int)()
    if others == "sleep":
        time.sleep(600)
    elif hvd.is_initialized():
        hvd.barrier()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
