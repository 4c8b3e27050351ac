"""Programs that use horovod.spark."""

import contextlib
import io
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from pyspark import SparkConf, SparkContext

import horovod.spark
from tests.launch.drivers import check_training, train_together
from tests.rig.cluster import wait_until


def start(master, **settings):
    named = {f"spark.{name.replace('_', '.')}": value for name, value in settings.items()}
    conf = SparkConf().setMaster(master).setAppName("test").setAll(named.items())
    return SparkContext(conf=conf.set("spark.ui.enabled", "false").set("spark.ui.showConsoleProgress", "false"))


def job_processes(text="halay._launch"):
    """On every host of this cluster, which has process ids of its own."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if text in " ".join(process.cmdline()) or process.name() == "sleep":
                found.append(process)
    return found


def assert_ranks_have_ended():
    """They have when `run` returns. An agent whose task is gone may still be on its way out."""
    assert not job_processes("function_rank")
    wait_until(lambda: not job_processes(), "the agents to end")


def own_rank():
    return int(os.environ["HOROVOD_RANK"])


def wait_with_a_daemon():
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    print("ready")
    time.sleep(600)


class Trigger(io.StringIO):
    """A stream that acts once every rank is ready."""

    def __init__(self, ranks, act):
        super().__init__()
        self._ranks, self._act = ranks, act

    def write(self, text):
        super().write(text)
        if "ready" in text and self.getvalue().count("ready") == self._ranks:
            self._act()


def a_job():
    def fail():
        import halay.numpy as hvd

        if own_rank() == 1:
            raise KeyError("the cause")
        hvd.init()

    with start("local[3]"):
        check_training(horovod.spark.run(train_together, args=(20,)), 20, [(n, n, 3, 0) for n in range(3)])
        with pytest.raises(RuntimeError, match=r'(?s)raise KeyError\("the cause"\).*rank 1 .* exited with code 1'):
            horovod.spark.run(fail, num_proc=2)
        assert_ranks_have_ended()
        with pytest.raises(RuntimeError, match=r"4 ranks need 4 Spark tasks at once, but local\[3\] runs only 3"):
            horovod.spark.run(print, num_proc=4)


def every_argument():
    def work(*, word):
        import shipped

        print(word)
        print(shipped.WORD, file=sys.stderr)
        secret = os.environ["HALAY_SECRET"]
        assert not any(secret in " ".join(process.cmdline()) for process in job_processes())
        return [os.environ.get(name) for name in ("GIVEN", "HOME", "HOROVOD_GLOO_IFACE", "WRAPPED")], sys.stdin.read()

    folder, out, errors = Path(tempfile.mkdtemp()), io.StringIO(), io.StringIO()
    (folder / "shipped.py").write_text("WORD = 'shipped'")
    (python := folder / "python").write_text(f'#!/bin/sh\nWRAPPED=yes exec {sys.executable} "$@"')
    python.chmod(0o755)
    with start("local[2]") as context:
        context.addPyFile(str(folder / "shipped.py"))
        options = {"env": {"GIVEN": 1, "HOME": None}, "nics": {"lo"}, "executable": python, "use_mpi": True}
        streams = {"stdout": out, "stderr": errors, "prefix_output_with_timestamp": True, "verbose": 2}
        results = horovod.spark.run(work, kwargs={"word": "said"}, **options, **streams)
        assert results == [(["1", None, "lo", "yes"], "")] * 2, results
        assert f"{time.localtime().tm_year}[1]<stdout>:said\n" in out.getvalue()
        assert "[0]<stderr>:shipped\n" in errors.getvalue() and "rank 1 is process" in errors.getvalue()
        with pytest.raises(RuntimeError, match="cannot run '/missing'"):
            horovod.spark.run(print, executable="/missing")
        data = os.urandom(30_000_000)
        assert horovod.spark.run(lambda: data[::-1]) == [data[::-1]] * 2


def every_ending():
    def kill_a_task(has_the_agent):
        (guardian,) = [each for each in job_processes() if "pyspark.daemon" in each.parent().cmdline()]
        tasks = guardian.parent().parent().children()
        (task,) = [each for each in tasks if (each == guardian.parent()) == has_the_agent]
        task.kill()

    with start("local[2,4]") as context:  # Spark tries a task four times, but no function may run twice.
        context.setJobGroup("the caller's", "", interruptOnCancel=True)
        for act, error, text in [
            (lambda: kill_a_task(False), RuntimeError, "the task of rank 1 .* has ended"),
            (lambda: kill_a_task(True), RuntimeError, "the task on login.test was cancelled or killed"),
            (lambda: context.cancelJobGroup("the caller's"), RuntimeError, "cancelled"),
            (lambda: os.kill(os.getpid(), signal.SIGINT), KeyboardInterrupt, None),
        ]:
            with pytest.raises(error, match=text):
                horovod.spark.run(wait_with_a_daemon, stdout=(out := Trigger(2, act)))
            assert out.getvalue().count("ready") == 2
            assert_ranks_have_ended()
            wait_until(lambda: not context.statusTracker().getActiveJobsIds(), "Spark's job to end")
        assert horovod.spark.run(own_rank) == [0, 1]


def slots_in_use():
    def hold(_):
        (folder / "held").touch()
        wait_until((folder / "released").exists, "the release", 300)

    folder = Path(tempfile.mkdtemp())
    with start("local[2]") as context:
        (holder := threading.Thread(target=context.parallelize([0], 1).foreach, args=[hold])).start()
        wait_until((folder / "held").exists, "the other job")
        with pytest.raises(TimeoutError, match="Only [01] of 2 Spark tasks have started.*start_timeout"):
            horovod.spark.run(own_rank, start_timeout=3)
        (folder / "released").touch()
        holder.join()  # Only our own job was cancelled.
        assert horovod.spark.run(own_rank) == [0, 1]


def executors_without_halay():
    folder = Path(tempfile.mkdtemp())
    (folder / "halay.py").write_text("raise ModuleNotFoundError('no halay here')")
    expected = pytest.raises(RuntimeError, match="(?s)every executor's Python has Halay.*no halay here")
    with start("local[2]", executorEnv_PYTHONPATH=str(folder)), expected:
        horovod.spark.run(own_rank)


def start_on_two_hosts(master, **settings):
    """An executor for each core, so that a host's ranks belong to different ones."""
    return start(master, executor_cores="1", executor_memory="500m", **settings)


def a_job_on_two_hosts(master):
    def fail_on_the_last():
        import halay.numpy as hvd

        hvd.init()
        if hvd.rank() == 3:
            raise KeyError("the cause")
        hvd.allreduce(np.ones(1))

    with start_on_two_hosts(master):
        results = horovod.spark.run(train_together, (20,), num_proc=4)
        check_training(results, 20, [(0, 0, 2, 0), (1, 1, 2, 0), (2, 0, 2, 1), (3, 1, 2, 1)])
        hosts = horovod.spark.run(socket.gethostname, num_proc=4)
        assert sorted(hosts[::2]) == sorted(hosts[1::2]) == ["node1.test", "node2.test"]
        with pytest.raises(RuntimeError, match=r'(?s)raise KeyError\("the cause"\).*rank 3 .* exited with code 1'):
            horovod.spark.run(fail_on_the_last, num_proc=4)
        with pytest.raises(TimeoutError, match="Only . of 5 Spark tasks"):
            horovod.spark.run(print, num_proc=5, start_timeout=2)

        def kill_an_executor():
            guardian = next(each for each in job_processes() if "pyspark.daemon" in each.parent().cmdline())
            next(each for each in guardian.parents() if each.name() == "java").kill()

        with pytest.raises(RuntimeError, match="task"):
            horovod.spark.run(wait_with_a_daemon, num_proc=4, stdout=Trigger(4, kill_an_executor))
        assert_ranks_have_ended()


def a_host_is_cut_off(master):
    def set_link(state):
        subprocess.run(["ip", "link", "set", "to-node2", state], check=True)

    with start(master, executor_memory="500m"):
        try:
            with pytest.raises(RuntimeError, match="lost node2.test: it has been silent for 3 s"):
                horovod.spark.run(wait_with_a_daemon, num_proc=4, stdout=Trigger(4, lambda: set_link("down")))
            wait_until(lambda: not job_processes("function_rank"), "that host to end its own ranks")
        finally:
            set_link("up")


def gpus_and_dynamic_allocation(master):
    def devices():
        from horovod.spark.task import get_available_devices

        return socket.gethostname(), get_available_devices()

    gpus = {"executor_resource_gpu_amount": "1", "task_resource_gpu_amount": "1"}
    on_demand = {"dynamicAllocation_enabled": "true", "dynamicAllocation_shuffleTracking_enabled": "true"}
    with start_on_two_hosts(master, **gpus, **on_demand):
        expected = [(host, [gpu]) for host in ("node1.test", "node2.test") for gpu in ("4", "5")]
        assert sorted(horovod.spark.run(devices, num_proc=4)) == expected


def a_driver_that_is_killed():
    code = "import horovod.spark, tests.on_spark.drivers as d; d.start('local[2]'); "
    code += "horovod.spark.run(d.wait_with_a_daemon)"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as driver:
        assert all(b"ready" in driver.stdout.readline() for _ in range(2))
        driver.kill()
    wait_until(lambda: not job_processes(), "the job to end")
