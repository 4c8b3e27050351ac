"""Whole scripts on the back end, under each launcher and under none."""

import os
import re
import subprocess
import sys

import pytest

from tests.c10d import script
from tests.launch import jobs
from tests.launch.jobs import HALAY_RUN
from tests.pool import ROOT
from tests.runtime.launchers import environment, launch
from tests.runtime.test_torchrun import STATIC, TORCHRUN, together

slow = pytest.mark.slow
SCRIPT = [sys.executable, script.__file__]
WAYS = ("DDP", "blocking", "wait", "future", "recv", "new_group")


def assert_twice(output, size, hosts):
    said = re.findall(r"rank (\d): (.*)", output)
    expected = f"total {size * (size + 1) // 2}, token 7, {hosts} host(s)"
    assert sorted(said) == [(str(rank), expected) for rank in range(size) for _ in range(2)]


def test_import_torch_registers_it_and_loads_nothing_of_weight():
    code = "import sys, torch; print(torch.distributed.Backend.HALAY, *sorted(m for m in sys.modules if 'halay' in m))"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    light = ["halay", "halay._coexistence", "halay._errors", "halay._torch_backend", "halay._version"]
    assert [name for name in loaded if "editable" not in name] == ["halay", *light]


@slow
def test_without_autoloading_halays_binding_registers_it():
    code = "import torch, halay.torch; print(torch.distributed.Backend.HALAY)"
    variables = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=variables) == b"halay\n"


@pytest.mark.slow
def test_the_tutorial_under_torchrun(cluster):
    command = [*TORCHRUN, "--standalone", "--nproc-per-node=2", sys.executable, ROOT / "examples/torch_all_gather.py"]
    result = launch(cluster, *command, host="node1")
    assert result.returncode == 0
    said = re.findall(r"rank (\d): a table of shape \(2, 4\) whose first column is \[0.0, 1.0\]", result.stdout)
    assert sorted(said) == ["0", "1"]


def test_torchrun_on_two_hosts(cluster):
    def on(node, ranks):
        flags = f"--nnodes=2 --nproc-per-node={ranks} {STATIC.format(node=node)}".split()
        return lambda: launch(cluster, *TORCHRUN, *flags, *SCRIPT, "twice", host=f"node{node + 1}")

    assert_twice(together(on(0, 2), on(1, 1)), 3, 2)


@slow
def test_halay_run_on_two_hosts(cluster):
    result = launch(cluster, *HALAY_RUN, "-np", "3", "-H", "node1.test:1,node2.test:2", *SCRIPT, "twice")
    assert result.returncode == 0
    assert_twice(result.stdout, 3, 2)


@slow
@pytest.mark.parametrize("launcher", [[], [*HALAY_RUN, "-np", "1"]], ids=["alone", "under halay run"])
def test_processes_that_the_script_spawns(tmp_path, launcher):
    result = jobs.run(*SCRIPT, "spawn", f"file://{tmp_path}/store", launcher=launcher, env=environment())
    assert result.returncode == 0, result.stderr
    assert sorted(re.findall(rb"rank (\d): total 3", result.stdout)) == [b"0", b"1"]


def check_survivors(output, how):
    for rank in (0, 1):
        said = dict(re.findall(rf"rank {rank}: (\w+): (.*)", output))
        assert tuple(said) == WAYS, output
        assert all(re.search(rf"rank 2 \(.*?\) {how} while rank {rank} waited", text) for text in said.values()), said
        assert f"rank {rank}: ended well" in output


@pytest.mark.parametrize(
    ("name", "how"), [("SIGKILL", "died"), pytest.param("SIGSTOP", "was frozen", marks=slow)], ids=["death", "freeze"]
)
def test_a_lost_peer_raises_in_every_kind_of_wait(name, how):
    result = jobs.run("-np", "3", "--heartbeat-timeout-seconds", "2", *SCRIPT, "outlive", name, env=environment())
    check_survivors(result.stdout.decode(), how)
    assert result.returncode != 0 and jobs.last_line(result.stderr).startswith("halay: rank 2 (")


@slow
@pytest.mark.parametrize(("name", "how"), [("SIGKILL", "died"), ("SIGSTOP", "was frozen")], ids=["death", "freeze"])
def test_a_lost_peer_under_torchrun(cluster, name, how):
    command = [*TORCHRUN, "--standalone", "--nproc-per-node=3", *SCRIPT, "outlive", name]
    check_survivors(launch(cluster, *command, host="node1", HALAY_HEARTBEAT_TIMEOUT_SECONDS="2").stdout, how)


@slow
def test_a_script_may_end_with_calls_in_flight():
    result = jobs.run("-np", "2", *SCRIPT, "leave_calls_in_flight", env=environment())
    assert result.returncode == 0, result.stderr


@slow
def test_a_new_group_names_a_dead_rank_that_held_the_store():
    result = jobs.run("-np", "2", *SCRIPT, "outlive_the_store", env=environment())
    assert re.search(rb"rank 1: new_group\(\): rank 0 \(.*\) died", result.stdout), result.stdout
