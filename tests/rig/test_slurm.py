import subprocess

from tests.rig.cluster import wait_until

pytest_plugins = ["tests.rig.fixtures"]


def test_tasks_run_on_both_nodes_with_their_gpus(slurm):
    output = slurm.run(["srun", "--nodes=2", "--gpus-per-node=2", "sh", "-c", "echo $(hostname) $CUDA_VISIBLE_DEVICES"])
    assert sorted(output.splitlines()) == ["node1.test 0,1", "node2.test 0,1"]


def test_a_reset_frees_the_nodes(slurm):
    with subprocess.Popen([*slurm.prefix(), "srun", "--nodes=2", "--exclusive", "sleep", "99"]):
        wait_until(lambda: slurm.processes("node2"), "the task")
        slurm.reset()
    assert slurm.run(["srun", "--nodes=2", "--exclusive", "--immediate=20", "echo", "free"]) == "free\nfree\n"
