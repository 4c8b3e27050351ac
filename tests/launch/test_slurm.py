"""Jobs inside the allocations of a real two-node Slurm."""

import os
import re
import shutil
import sys
import time
from pathlib import Path

import pytest

from tests.launch.jobs import (
    DEADLINE_SECONDS,
    clean_environment,
    last_line,
    output_of,
    python,
    read_until,
    run,
    wait_until,
)
from tests.launch.remote import (
    FAMILY,
    TRAINING,
    matching,
    rewritten,
    run_on,
    running_on,
    sorted_lines,
    trained,
    wait_until_empty,
)

TWO_TASKS = ["salloc", "--quiet", "--nodes=2", "--ntasks=2"]


@pytest.fixture(autouse=True)
def without_ssh(slurm):
    with rewritten(slurm.cluster.home / ".ssh/authorized_keys", ""):
        yield


def submit(slurm, folder, *arguments):
    environment = clean_environment(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    run("--wait", "--output=out", *arguments, launcher=[*slurm.prefix(), "sbatch"], cwd=folder, env=environment)
    return (folder / "out").read_bytes()


@pytest.mark.slow
def test_the_manuals_sbatch_file_trains_as_a_single_process_would(slurm, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/slurm.md").read_text()
    (tmp_path / "train.sbatch").write_text(re.search(r"```sh\n(#!/bin/bash.*?)```", manual, re.DOTALL)[1])
    shutil.copy(TRAINING[1], tmp_path / "train.py")
    assert sorted_lines(submit(slurm, tmp_path, "train.sbatch")) == trained(["node1.test"] * 2 + ["node2.test"] * 2)


def test_an_old_sbatch_file_that_builds_a_host_list(slurm, tmp_path):
    script = "horovodrun -np 3 -H $(srun hostname | sort -r | sed 's/$/:2/' | paste -sd,) printenv SLURMD_NODENAME"
    output = submit(slurm, tmp_path, "--nodes=2", f"--wrap={script}")
    assert sorted_lines(output) == ["[0]<stdout>:node2", "[1]<stdout>:node2", "[2]<stdout>:node1"]


def test_a_host_outside_the_allocation_is_refused(slurm):
    result = run_on(slurm, "-H", "node1,node2", "true", before=["salloc", "--quiet", "--nodelist=node1"])
    assert result.returncode == 2
    assert b"node2 is not in this Slurm allocation, which has node1." in result.stderr


@pytest.mark.parametrize(
    ("asked", "ranks"),
    [
        ("-N2 --ntasks-per-node=2 -c3", ["node1 6"] * 2 + ["node2 6"] * 2),
        ("-N2 -c2 --gres=gpu:a100:2", ["node1 2 0,1"] * 2 + ["node2 2 0,1"] * 2),
        ("-N2 --gpus=6", ["node1 1 0,1,2,3"] * 4 + ["node2 1 0,1"] * 2),
        ("-N2 -n4 --gpus-per-task=1 --mem-per-cpu=100", ["node1 3 0,1,2"] * 3 + ["node2 1 0"]),
        ("-N1 -n2 : -N1 --gpus=1", ["node1 2"] * 2 + ["node2 1 0"]),
    ],
)
def test_ranks_see_all_the_cpus_and_gpus_of_their_node(slurm, asked, ranks):
    script = "echo $SLURM_PROCID $SLURMD_NODENAME $SLURM_CPUS_ON_NODE $CUDA_VISIBLE_DEVICES"
    options = {"before": ["salloc", "--quiet", *asked.split()], "env": clean_environment(SRUN_CPUS_PER_TASK="1")}
    result = run_on(slurm, "sh", "-c", script, **options)
    assert sorted_lines(result.stdout) == [f"[{rank}]<stdout>:{rank} {seen}" for rank, seen in enumerate(ranks)]


def test_bytes_pass_unchanged_whatever_srun_is_told_by_variables(slurm):
    code = """
    data = sys.stdin.buffer.read()
    sys.stdout.buffer.write(data + os.environb[b"V"] + os.environb[b"SLURM_NTASKS"])
    """
    data = bytes(byte for byte in range(256) if byte not in b"\r\n") * 2000
    meddling = ["env", "SLURM_LABELIO=1", "SLURM_UNBUFFEREDIO=1", "SLURM_EXPORT_ENV=NONE", "V=64(x2)"]
    result = run_on(slurm, *python(code), input=data, before=[*TWO_TASKS, *meddling])
    assert [output_of(rank, result.stdout) for rank in range(2)] == [[data + b"64(x2)2"], [b"64(x2)2"]]


def test_the_launcher_may_itself_be_a_step(slurm):
    result = run_on(slurm, "hostname", before=[*TWO_TASKS, "srun", "--nodes=1", "--ntasks=1"])
    assert sorted_lines(result.stdout) == ["[0]<stdout>:node1.test", "[1]<stdout>:node2.test"]


def test_one_failure_ends_both_nodes_with_its_own_code(slurm):
    result = run_on(slurm, "sh", "-c", f"[ $HOROVOD_RANK = 1 ] && sleep 0.3 && exit 7\n{FAMILY}", before=TWO_TASKS)
    assert (result.returncode, last_line(result.stderr)) == (7, "halay: rank 1 (node2) exited with code 7.")
    wait_until_empty(slurm)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["halay run", "--nodelist=node2"], ids=["launcher", "srun"])
def test_a_killed_launcher_or_srun_leaves_no_rank_while_the_allocation_lasts(slurm, victim):
    lasting = [*TWO_TASKS, "sh", "-c", '"$@"; exec sleep 602', "sh"]
    with running_on(slurm, "sh", "-c", FAMILY, ranks=2, before=lasting):
        next(each for each in matching(slurm, None, victim) if each.name().startswith(("python", "srun"))).kill()
        began = time.monotonic()
        wait_until(lambda: not any(map(slurm.processes, slurm.hosts)))
        assert time.monotonic() - began < 10


def test_scancel(slurm):
    script = "trap 'echo warned' USR1; echo ready; while :; do sleep 0.05; done"
    with running_on(slurm, "sh", "-c", script, ranks=2, before=TWO_TASKS) as job:
        (job_id,) = slurm.run(["squeue", "--noheader", "--format=%A"]).split()
        slurm.run(["scancel", "--signal=USR1", job_id])
        read_until(job.stdout.fileno(), b"warned\n", 2)
        slurm.run(["scancel", job_id])
        assert job.wait(DEADLINE_SECONDS) != 0
    wait_until_empty(slurm)


def test_an_allocation_that_has_ended(slurm):
    stale = clean_environment(SLURM_JOB_ID="999", SLURM_JOB_NODELIST="node[1-2]")
    assert b"the allocation has ended" in run_on(slurm, "true", env=stale).stderr
