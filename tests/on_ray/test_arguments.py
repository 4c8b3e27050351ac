"""What needs no cluster. Nothing here may call into Ray, which would start one outside the rig."""

import inspect
import queue
import subprocess
import sys

import pytest

from halay._config import Launcher, find_launcher
from tests.launch.drivers import require_modules


@pytest.fixture
def executor_class():
    require_modules("ray")
    from horovod.ray import RayExecutor

    return RayExecutor


def test_the_signatures_are_horovods(executor_class):
    def names(function):
        return " ".join(inspect.signature(function).parameters).removeprefix("self ")

    assert names(executor_class) == (
        "settings num_workers num_hosts num_workers_per_host cpus_per_worker use_gpu gpus_per_worker "
        "use_current_placement_group min_workers max_workers reset_limit cooldown_range elastic_timeout "
        "override_discovery"
    )
    assert names(executor_class.create_settings) == "timeout_s ssh_identity_file ssh_str placement_group_timeout_s nics"
    assert names(executor_class.start) == "executable_cls executable_args executable_kwargs extra_env_vars"
    assert names(executor_class.execute) == "fn callbacks"
    assert names(executor_class.run) == "fn args kwargs callbacks"
    assert names(executor_class.run_remote) == "fn args kwargs"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "either num_workers, or num_hosts"),
        ({"num_workers": 2, "num_hosts": 2}, ValueError, "either num_workers, or num_hosts"),
        ({"num_workers": 0}, ValueError, "num_workers must be a whole number"),
        ({"num_hosts": 1, "num_workers_per_host": None}, ValueError, "num_workers_per_host must be"),
        ({"num_workers": 1, "gpus_per_worker": 1}, ValueError, "use_gpu=True"),
        ({"num_workers": 1, "use_gpu": True, "gpus_per_worker": 0}, ValueError, "above 0"),
        ({"min_workers": 1, "max_workers": 2}, NotImplementedError, "elastic job on Ray.*horovod.run"),
    ],
)
def test_refusals(executor_class, options, error, message):
    with pytest.raises(error, match=message):
        executor_class(executor_class.create_settings(), **options)


def test_calls_need_a_start_and_callbacks_are_reported(executor_class):
    executor = executor_class(executor_class.create_settings(), num_workers=2)
    executor.shutdown()
    with pytest.warns(UserWarning, match="never called"), pytest.raises(RuntimeError, match=r"Call start\(\) first"):
        executor.run(print, callbacks=[print])


def test_the_elastic_executor_can_be_imported_but_not_used(executor_class):
    from horovod.ray import ElasticRayExecutor

    for use in (ElasticRayExecutor, ElasticRayExecutor.create_settings):
        with pytest.raises(NotImplementedError, match="RayExecutor.num_workers"):
            use(None)


def test_settings_become_variables(executor_class):
    from halay.ray._settings import variables_for

    settings = executor_class.create_settings(nics={"ib0", "eth0"})
    assert variables_for(settings, {}) == {"HOROVOD_GLOO_IFACE": "eth0,ib0", "HOROVOD_START_TIMEOUT": "30"}
    for seconds, start in [(5, "30"), (90, "90"), (0, "0")]:
        assert variables_for(settings, {"HOROVOD_GLOO_TIMEOUT_SECONDS": seconds})["HOROVOD_START_TIMEOUT"] == start


def test_the_logger_needs_a_queue(executor_class):
    from horovod.ray import ray_logger

    ray_logger.configure(logged := queue.SimpleQueue())
    ray_logger.log({"loss": 1})
    assert logged.get_nowait() == {"loss": 1}
    ray_logger.configure(None)
    with pytest.warns(UserWarning, match="drops its values"):
        ray_logger.log({})


def test_a_worker_is_nearer_than_the_step_that_started_ray():
    step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "OMPI_COMM_WORLD_RANK": "0"}
    assert find_launcher(step | {"HALAY_RAY_JOB": "job"}) is Launcher.RAY
    assert find_launcher({"HALAY_RAY_JOB": "job", "HALAY_RENDEZVOUS": "inner"}) is Launcher.HALAY


def test_without_ray_the_import_names_the_extra():
    code = "import sys; sys.modules['ray'] = None; import horovod.ray"
    assert 'pip install ".[ray]"' in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
