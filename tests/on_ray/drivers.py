"""Programs that use RayExecutor. Each runs on the first of two nodes, which have two CPUs and two GPUs each."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import ray
from ray.exceptions import RayActorError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from horovod.common.exceptions import HorovodInternalError
from horovod.ray import BaseHorovodWorker, RayExecutor
from tests.launch.drivers import check_training, train, train_together
from tests.rig.cluster import wait_until


@contextlib.contextmanager
def started(*executable, timeout_s=300, extra_env_vars=None, **options):
    if not ray.is_initialized():
        ray.init()
    executor = RayExecutor(RayExecutor.create_settings(timeout_s=timeout_s), **options)
    executor.start(*executable, extra_env_vars=extra_env_vars)
    try:
        yield executor
    finally:
        executor.shutdown()


def own_rank():
    return int(os.environ["HOROVOD_RANK"])


def wait_until_gone(pids):
    def is_gone(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(is_gone, pids)), "the workers to end")


def wait_until_free():
    wait_until(lambda: ray.available_resources().get("CPU") == 4, "the CPUs to be freed")


def a_job_on_two_nodes():
    def fail_on_the_last(_):
        import halay.numpy as hvd

        if hvd.rank() == 2:
            raise KeyError("the cause")
        hvd.allreduce(np.ones(1))

    with started(num_workers=3) as executor:
        results = executor.run(train_together, args=[20])
        hosts = executor.execute(lambda _: socket.gethostname())
        assert sorted(set(hosts)) == ["node1.test", "node2.test"]
        if hosts[0] == hosts[1]:
            check_training(results, 20, [(0, 0, 2, 0), (1, 1, 2, 0), (2, 0, 1, 1)])
        else:
            check_training(results, 20, [(0, 0, 1, 0), (1, 0, 2, 1), (2, 1, 2, 0)])
        with pytest.raises(KeyError, match=r'(?s)raise KeyError\("the cause"\).*this is rank 2'):
            executor.execute(fail_on_the_last)
        pids = executor.run(os.getpid)
    wait_until_gone(pids)
    wait_until_free()


def an_executable_on_one_node():
    class Trainer(BaseHorovodWorker):
        def __init__(self, steps, *, name):
            import halay.numpy as hvd

            super().__init__()
            hvd.init()
            self.steps, self.name = steps, f"{name}{hvd.rank()}{os.environ['EXTRA']}"

    options = {"num_hosts": 1, "num_workers_per_host": 2, "extra_env_vars": {"EXTRA": 7}}
    with started(Trainer, [5], {"name": "t"}, **options) as executor:
        check_training(executor.execute(lambda each: train_together(each.steps)), 5, [(0, 0, 2, 0), (1, 1, 2, 0)])
        assert executor.execute_single(lambda trainer: trainer.name) == "t07"
        pending = [executor.run_remote(train_together, kwargs={"steps": steps}) for steps in (1, 2)]
        for steps, references in enumerate(pending, 1):
            check_training(ray.get(references), steps, [(0, 0, 2, 0), (1, 1, 2, 0)])
        child = [sys.executable, "-c", "import halay.numpy as hvd; hvd.init()"]
        for refusal in ("this child of it cannot be that rank too", "only the worker itself is a rank"):
            said = executor.execute_single(lambda _: subprocess.run(child, capture_output=True, text=True).stderr)
            assert refusal in said, said
            executor.execute(lambda _: sys.modules["halay.numpy"].shutdown())
        with pytest.raises(RuntimeError, match="started already"):
            executor.start()


def pytorch_on_two_nodes_with_gpus_listed():
    def fit(is_together):
        import torch

        torch.manual_seed(0)
        model, rows = torch.nn.Linear(4, 1).double(), torch.randn(16, 4).double()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        if is_together:
            import horovod.torch as hvd

            hvd.init()
            optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
            hvd.broadcast_parameters(model.state_dict(), root_rank=0)
            rows = rows[hvd.rank() :: hvd.size()]
        for _ in range(5):
            optimizer.zero_grad()
            (model(rows) - rows.sum(1, keepdim=True)).square().mean().backward()
            optimizer.step()
        return model.weight.detach().numpy()

    with started(num_hosts=2, num_workers_per_host=2, use_gpu=True) as executor:
        for weights in executor.run(fit, [True]):
            np.testing.assert_allclose(weights, executor.execute_single(lambda _: fit(False)), rtol=1e-12)
        seen = executor.run(lambda: (os.environ["CUDA_VISIBLE_DEVICES"], os.environ["HOROVOD_LOCAL_RANK"]))
        assert [local_rank for _, local_rank in seen] == ["0", "1", "0", "1"]
        own = executor.run(lambda: str(*ray.get_gpu_ids()))
        assert [listed.split(",")[int(local_rank)] for listed, local_rank in seen] == own
        assert sorted(own) == ["0", "0", "1", "1"]


def failures_end_every_wait(hosts):
    def before_init():
        import halay.numpy as hvd

        if own_rank() == 1:
            raise KeyError("too early")
        hvd.init()

    def with_a_slow_exit():
        import halay.numpy as hvd

        hvd.init()
        if hvd.rank() == 1:
            hvd.shutdown()
            time.sleep(0.5)
            raise KeyError("after the peer")
        hvd.allreduce(np.ones(1))

    def in_a_step():
        import halay.numpy as hvd

        if hvd.rank() == 1:
            raise KeyError("in a step")
        hvd.allreduce(np.full(1, 100.0))

    def add_up():
        import halay.numpy as hvd

        return hvd.allreduce(np.ones(1), op=hvd.Sum).item()

    class Unreadable:
        def __reduce__(self):
            return (lambda: 1 / (own_rank() - 1), ())

    with started(num_hosts=hosts, num_workers_per_host=2 // hosts) as executor:
        first, second = executor.run_remote(before_init)
        with pytest.raises(HorovodInternalError, match=r"(?s)rank 1 raised an error while.*failed first.*too early"):
            ray.get(first)
        with pytest.raises(KeyError, match="too early"):
            ray.get(second)
        with pytest.raises(KeyError, match="after the peer"):
            executor.run(with_a_slow_exit)
        np.testing.assert_allclose(executor.run(train_together, [3])[1][0], train(3), rtol=1e-12)

        # The second call is queued already, and its allreduce must not pair with the first's.
        failed, queued = executor.run_remote(in_a_step), executor.run_remote(add_up)
        assert ray.get(queued) == [2, 2]
        with pytest.raises(HorovodInternalError, match="(?s)rank 1 failed first.*in a step"):
            ray.get(failed[0])
        with pytest.raises(ray.exceptions.RayError, match="ZeroDivisionError"):
            executor.run(lambda _: add_up(), [Unreadable()])
        assert executor.run(add_up) == [2, 2]


def a_death_ends_every_wait(is_before_init):
    def work():
        import halay.numpy as hvd

        if not is_before_init:
            hvd.init()
        if own_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        hvd.init()
        hvd.allreduce(np.ones(1))

    with started(num_hosts=2) as executor:
        with pytest.raises(HorovodInternalError, match="(?s)rank 1.*died.*rank 1 failed first"):
            ray.get(executor.run_remote(work)[0])
        assert executor.execute_single(lambda _: own_rank()) == 0
        with pytest.raises(RayActorError) as caught:
            executor.run(train_together, [1])
        assert "that actor was rank 1" in caught.value.__notes__[0]
        executor.shutdown()
        executor.start()
        assert executor.run(own_rank) == [0, 1]


def init_on_one_worker_times_out():
    def init(_):
        import halay.numpy as hvd

        hvd.init()

    with started(num_workers=2, timeout_s=1) as executor:
        for _ in range(2):
            with pytest.raises(HorovodInternalError, match="has waited .* for rank 1 to call it.*timeout_s"):
                executor.execute_single(init)


def too_few_resources():
    ray.init()
    settings = RayExecutor.create_settings(placement_group_timeout_s=1)
    for options, wanted in [({"num_workers": 5}, "5 workers with 1 CPU"), ({"num_hosts": 3}, "on 3 nodes")]:
        executor = RayExecutor(settings, **options)
        with pytest.raises(TimeoutError, match=f"no room for .*{wanted}.*2 nodes, with . of 4 CPU"):
            executor.start()
        executor.shutdown()
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


def inside_a_placement_group():
    @ray.remote(num_cpus=0)
    def trial():
        with started(num_workers=2) as executor:
            groups = executor.run(lambda: ray.util.get_current_placement_group().id)
            crowded = RayExecutor(RayExecutor.create_settings(placement_group_timeout_s=1), num_workers=1)
            with pytest.raises(TimeoutError, match="not started in the current placement group"):
                crowded.start()
            return groups, executor.run(train_together, [4])

    ray.init()
    group = ray.util.placement_group([{"CPU": 1}] * 2, strategy="STRICT_PACK")
    groups, results = ray.get(trial.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group)).remote())
    assert groups == [group.id] * 2
    check_training(results, 4, [(0, 0, 2, 0), (1, 1, 2, 0)])
    assert ray.util.placement_group_table(group)["state"] == "CREATED"


def nothing_outlives_a_job():
    def spawn():
        return [os.getpid(), subprocess.Popen(["sleep", "600"]).pid]

    class Broken:
        def __init__(self):
            if own_rank() == 1:
                raise KeyError("in the constructor")
            time.sleep(600)

    with started(num_workers=2) as executor:
        pids = executor.run(spawn)
        executor.run_remote(time.sleep, [600])
    wait_until_gone([pid for each in pids for pid in each])
    with pytest.raises(KeyError, match="in the constructor"), started(Broken, num_workers=2):
        pass
    wait_until_free()

    dropped = RayExecutor(RayExecutor.create_settings(), num_workers=2)
    dropped.start()
    pending = dropped.run_remote(os.getpid)
    del dropped
    wait_until_gone(ray.get(pending))


def a_node_dies():
    def work():
        import halay.numpy as hvd

        hvd.init()
        hvd.barrier()
        if socket.gethostname() == "node2.test":
            next(each for each in psutil.Process().parents() if each.name() == "raylet").kill()
            time.sleep(600)
        hvd.allreduce(np.ones(1))

    # If the supervisor was on that node too, the peer's error may come first.
    with started(num_hosts=2) as executor, pytest.raises((RayActorError, HorovodInternalError)):
        executor.run(work)
    with started(num_workers=2) as executor:
        check_training(executor.run(train_together, [3]), 3, [(0, 0, 2, 0), (1, 1, 2, 0)])


def a_worker_on_its_own():
    ray.init()
    actor = ray.remote(BaseHorovodWorker).remote(world_rank=3, world_size=4)
    actor.update_env_vars.remote({"NUMBER": 5})
    actor.start_executable.remote(dict, None, {"key": 1})
    variables = ray.get(actor.env_vars.remote())
    assert [variables[name] for name in ("NUMBER", "HOROVOD_RANK", "HOROVOD_SIZE")] == ["5", "3", "4"]
    assert ray.get(actor.execute.remote(lambda executable: executable["key"])) == 1
    assert ray.get(actor.node_id.remote()) in [node["NodeID"] for node in ray.nodes()]
