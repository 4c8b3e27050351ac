"""Starts a Ray of its own."""

import ray

from horovod.ray import RayExecutor


def add_ranks():
    import halay.numpy as hvd

    hvd.init()
    return int(hvd.allreduce(hvd.rank() + 1, op=hvd.Sum))


ray.init(num_cpus=2, object_store_memory=10**8)
executor = RayExecutor(RayExecutor.create_settings(), num_workers=2)
executor.start()
print(executor.run(add_ranks))
executor.shutdown()
