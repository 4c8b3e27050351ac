"""Each framework's own launcher in a local cluster, and an elastic job while the cluster changes."""

import re
import shutil
from pathlib import Path

import pytest

from halay._config import usable_cores
from tests.launch.jobs import DEADLINE_SECONDS, read_until, wait_until
from tests.requirements import require_programs

HERE = Path(__file__).parent


def halves(output):
    return sorted(re.findall(r"(\S+) trained on 12 of 24 rows", output))


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["pytorch", "megatron"])
def test_torchrun_needs_no_flags(site, framework):
    shutil.copy(HERE / "torch_training.py", site.storage / "train.py")
    site.create("a", "--framework", framework)
    assert halves(site.output("exec", "a", "--all", "--", "torchrun", "train.py")) == ["a-0", "a-1"]


def test_variables_follow_scaling(site):
    site.create("a", "--framework=megatron", "--slots=4")
    site.output("scale", "a", "--nodes=3")
    variables = "$MASTER_ADDR $NNODES $NODE_RANK $GPUS_PER_NODE $CUDA_DEVICE_MAX_CONNECTIONS"
    assert [site.shell("a", f"echo {variables}", node) for node in (0, 2)] == ["a-0 3 0 4 1\n", "a-0 3 2 4 1\n"]
    show = "echo $NODE_RANK $PET_NODE_RANK $NNODES $PET_NNODES $PET_MASTER_PORT $RATE"
    lines = site.shell("a", f"NNODES=2 MASTER_PORT=1234 RATE='1 %' on-all-nodes sh -c '{show}'").splitlines()
    assert sorted(lines) == [f"{node} {node} 3 3 1234 1 %" for node in range(3)]
    assert site.shell("a", "echo $PET_NNODES") == "\n"  # A lone torchrun would wait for the other nodes.
    assert int(site.shell("a", "echo $OMP_NUM_THREADS")) == max(1, usable_cores() // 12)


@pytest.mark.slow
def test_deepspeed(site, cluster):
    require_programs("pdsh")
    site.prefix = cluster.prefix()  # Its launcher uses the machine's first address.
    shutil.copy(HERE / "torch_training.py", site.storage / "train.py")
    site.create("a", "--framework=deepspeed")
    assert site.shell("a", "cat /job/hostfile") == "a-0 slots=1\na-1 slots=1\n"
    command = "deepspeed --hostfile /etc/mpi/hostfile train.py --deepspeed"
    with site.start("exec", "a", "--", *command.split()) as job:
        output, errors = job.communicate(timeout=5 * DEADLINE_SECONDS)
    assert (job.returncode, halves(output.decode())) == (0, ["a-0", "a-1"]), errors.decode()


@pytest.mark.parametrize("with_death", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_elastic_job_follows_the_cluster(site, with_death):
    def await_nodes(*numbers):
        line = " ".join(["training on", *(f"a-{number}" for number in numbers), "now"])
        read_until(job.stdout.fileno(), line.encode())

    shutil.copy(HERE / "elastic_training.py", site.storage / "train.py")
    site.create("a", "--nodes=2" if with_death else "--nodes=1")
    command = "horovodrun --min-np 1 --hostfile /etc/mpi/hostfile python train.py"
    with site.start("exec", "a", "--", *command.split()) as job:
        kept = [0, 1] if with_death else [0]
        await_nodes(*kept)
        site.output("scale", "a", "--nodes", len(kept) + 1)
        await_nodes(*kept, len(kept))
        if with_death:
            site.first_process("a-1").kill()
            await_nodes(0, 2)
            await_nodes(0, 1, 2)
        site.output("scale", "a", "--nodes", len(kept))
        await_nodes(*kept)
        (site.storage / "enough").touch()
        output, errors = job.communicate(timeout=DEADLINE_SECONDS)
    assert job.returncode == 0, errors.decode()
    assert sorted(re.findall(r"a-(\d) has the right weights", output.decode())) == list(map(str, kept))
    if not with_death:  # The worker has left at a commit.
        assert not re.search("lost|killed|fail", errors.decode()), errors.decode()
    wait_until(lambda: not any("train.py" in line for line in site.command_lines()))
