import os
import sys

import pytest

from halay._launch.hosts import Host
from halay._launch.job import LaunchError
from halay._launch.schedulers import Allocation, read_allocation

pytest_plugins = ["tests.rig.fixtures"]

SHOW = (
    "import os; from halay._launch.schedulers import *;"
    "print(*(f'{host.name}:{host.slots}' for host in read_allocation(os.environ).hosts), sep=',')"
)


def slurm_job(resources=None, **variables):
    variables = {"JOB_NODELIST": "n[1-4]", **variables}
    return read_allocation({f"SLURM_{name}": value for name, value in variables.items()}, resources)


def slots_of(allocation):
    return [host.slots for host in allocation.hosts]


def test_outside_a_job_there_is_no_allocation():
    assert read_allocation({"SLURM_CONF": "/etc/slurm.conf", "SLURM_JOB_NODELIST": "", "PBS_NODEFILE": ""}) is None


@pytest.mark.parametrize(
    ("variables", "slots"),
    [
        ({}, [1, 1, 1, 1]),
        ({"TASKS_PER_NODE": "2(x3),1"}, [2, 2, 2, 1]),
        ({"GPUS_PER_NODE": "a100:4"}, [4, 4, 4, 4]),
        ({"GPUS_PER_NODE": "a100:2,v100:1"}, [3, 3, 3, 3]),
        ({"TASKS_PER_NODE": "2(x3),1", "NTASKS": "7", "GPUS_PER_NODE": "4"}, [2, 2, 2, 1]),
        ({"TASKS_PER_NODE": "1(x4)", "NTASKS": "4", "GPUS_PER_TASK": "2", "GPUS_ON_NODE": "2"}, [1, 1, 1, 1]),
        ({"TASKS_PER_NODE": "64(x4)", "GPUS_ON_NODE": "8"}, [8, 8, 8, 8]),
        ({"TASKS_PER_NODE": "3", "NTASKS": "3", "STEP_NODELIST": "n2"}, [1, 3, 1, 1]),
    ],
)
def test_slurm_slots(variables, slots):
    assert slurm_job(**variables) == Allocation("Slurm", [Host(f"n{n}", count) for n, count in enumerate(slots, 1)])


def test_only_the_controller_knows_how_a_total_of_gpus_is_spread():
    guessed = slurm_job(GPUS="6")
    assert slots_of(guessed) == [2, 2, 1, 1] and "--gpus-per-node" in guessed.doubt
    told = slurm_job({"n1": "gpu:a100:2,gpu:v100:1", "n2": "nic:2,gpu:1", "n3": "gpu:1", "n4": "gpu:1"}, GPUS="6")
    assert slots_of(told) == [3, 1, 1, 1] and not told.doubt


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"JOB_NODELIST": "n[1-"}, "SLURM_JOB_NODELIST: .*brackets"),
        ({"JOB_NODELIST": "n[1-999999999]"}, "SLURM_JOB_NODELIST: .*100,000 hosts"),
        ({"TASKS_PER_NODE": "2(x999999999999)"}, "SLURM_TASKS_PER_NODE: .*100,000 hosts"),
        ({"TASKS_PER_NODE": "2x4"}, "SLURM_TASKS_PER_NODE: '2x4'"),
        ({"TASKS_PER_NODE": "2(x3)"}, "describes 3 nodes, but the job has 4"),
        ({"GPUS_PER_NODE": "a100"}, "SLURM_GPUS_PER_NODE: 'a100'"),
    ],
)
def test_a_bad_variable_is_named(variables, message):
    with pytest.raises(LaunchError, match=message):
        slurm_job(**variables)


@pytest.mark.parametrize(
    ("flags", "hosts"),
    [
        ("--nodes=2 --ntasks=3", "node1:2,node2:1"),
        ("--nodes=2 --gpus-per-node=a100:4", "node1:4,node2:4"),
        ("--nodes=2 --ntasks-per-node=1 --gpus-per-node=3", "node1:3,node2:3"),
        ("--nodes=2 --ntasks-per-node=2 --gpus-per-node=4", "node1:2,node2:2"),
        ("--nodes=2 --cpus-per-task=4", "node1:1,node2:1"),
        ("--nodes=2 --gres=gpu:2 srun --nodes=1 --ntasks=1", "node1:2,node2:2"),
        ("--nodes=1 --ntasks=2 : --nodes=1 --gpus-per-node=3", "node1:2,node2:3"),
    ],
)
def test_real_slurm_jobs(slurm, flags, hosts):
    assert slurm.run(["salloc", *flags.split(), sys.executable, "-c", SHOW]).strip() == hosts


def test_other_schedulers(tmp_path):
    hosts = [Host("a.test", 2), Host("b.test", 1)]
    (tmp_path / "pbs").write_text("a.test\nb.test\na.test\n")
    (tmp_path / "sge").write_text("a.test 2 all.q@a.test UNDEFINED\nb.test 1 all.q@b.test 0,1\n")
    assert read_allocation({"PBS_NODEFILE": str(tmp_path / "pbs")}) == Allocation("PBS", hosts)
    assert read_allocation({"LSB_MCPU_HOSTS": "a.test 2 b.test 1 "}) == Allocation("LSF", hosts)
    assert read_allocation({"PE_HOSTFILE": str(tmp_path / "sge")}) == Allocation("SGE", hosts)
    for environment, message in [
        ({"PBS_NODEFILE": str(tmp_path / "gone")}, "cannot read PBS_NODEFILE"),
        ({"LSB_MCPU_HOSTS": "a.test 2 b.test"}, "LSB_MCPU_HOSTS: 'b.test'"),
        ({"PE_HOSTFILE": str(tmp_path / "pbs")}, "pbs, line 1: 'a.test'"),
        ({"PE_HOSTFILE": os.devnull}, "names no host"),
    ]:
        with pytest.raises(LaunchError, match=message):
            read_allocation(environment)
