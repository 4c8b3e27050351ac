"""The benchmark on real hosts."""

import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from halay._bench.rank.star import Star
from halay._bench.remote import choose_hosts
from tests.bench.test_command import BENCH, at_start_up, bench, names
from tests.requirements import unavailable
from tests.rig.cluster import wait_until

ALLOCATION = {"LSB_JOBID": "1", "LSB_MCPU_HOSTS": "node1.test 2 node2.test 3"}


@pytest.mark.parametrize(
    ("flags", "environment", "ranks", "hosts"),
    [
        ("", {}, 2, None),
        ("-np 5", {}, 5, None),
        ("-H localhost:3", ALLOCATION, 3, None),
        ("", ALLOCATION, 5, ("node1.test", "node2.test")),
        ("-np 3 -H a.test:2,b.test:2,c.test:2", {}, 3, ("a.test", "b.test")),
    ],
)
def test_hosts_are_chosen_as_the_launcher_chooses_them(flags, environment, ranks, hosts):
    count, chosen = choose_hosts(flags.split(), environment)
    assert (count, chosen and chosen.names) == (ranks, hosts)


def test_only_ranks_with_the_secret_meet():
    with socket.socket() as held, ThreadPoolExecutor(3) as pool:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        held.bind(("127.0.0.1", 0))

        def meet(rank, secret="right"):
            return Star(held.getsockname(), rank, 3, secret).gather(10 + rank)

        centre = pool.submit(meet, 0)
        refusal = pool.submit(meet, 1, "wrong").exception(60)
        others = [pool.submit(meet, rank) for rank in (2, 1)]
        assert [each.result(60) for each in (centre, *others)] == [[10, 11, 12]] * 3
    assert isinstance(refusal, ConnectionError)


@pytest.mark.slow
def test_measures_on_ssh_hosts(tmp_path, cluster):
    (tmp_path / "hosts").write_text("node1.test slots=1\nnode2.test slots=1\n")
    arguments = f"--hostfile={tmp_path}/hosts -p 2222 --parts=all --peers=gloo --sizes=1MiB --models=conv"
    finished, results = bench(tmp_path, arguments, cluster.prefix())
    assert finished.returncode == 0, finished.stdout
    assert finished.stdout.startswith("2 ranks on node1.test, node2.test")
    assert names(results["allreduce"]) == names(results["collectives"]) == {"halay.torch", "halay.numpy", "Gloo"}
    assert names(results["training"]) == {"halay.torch", "halay.torch sharded", "Gloo", "control"}


@pytest.mark.slow
def test_measures_beside_mpi_on_hosts_and_drops_a_contestant_that_is_wrong_on_one(tmp_path, cluster):
    sabotage = (
        "import os\n"
        "if os.environ.get('RANK') == '1':\n"
        "    import halay.numpy as hvd\n"
        "    real = hvd.allreduce_\n"
        "    hvd.allreduce_ = lambda values, op: real(values, op=op).fill(0)\n"
    )
    environment = at_start_up(tmp_path, sabotage) | {"OMPI_MCA_btl_tcp_if_include": "10.77.0.0/24"}
    arguments = "-H node1.test,node2.test --parts=allreduce,collectives --peers=openmpi --sizes=4 --turn-seconds=0.3"
    finished, results = bench(tmp_path, arguments, cluster.prefix(), environment)
    for absence in results["absent"]:
        unavailable(absence["reason"])
    assert list(results["failures"]) == ["halay.numpy"], finished.stdout
    assert "wrong result: on rank 1" in results["failures"]["halay.numpy"]
    assert sum(name.startswith("Open MPI") for name in names(results["collectives"])) == 2


@pytest.mark.slow
def test_measures_in_a_slurm_allocation(tmp_path, slurm):
    prefix = [*slurm.prefix(), "salloc", "--nodes=2"]
    finished, results = bench(tmp_path, "--parts=allreduce --peers=gloo --sizes=4", prefix)
    assert finished.returncode == 0, finished.stdout
    assert results["plan"]["hosts"]["names"] == slurm.hosts
    assert names(results["allreduce"]) == {"halay.torch", "halay.numpy", "Gloo"}


@pytest.mark.slow
def test_no_rank_on_a_host_outlives_a_killed_run(tmp_path, cluster):
    arguments = ["-H", "node1.test,node2.test", "--parts=allreduce", "--peers=none", "--turn-seconds=600"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([*cluster.prefix(), *BENCH, *arguments], env=environment, stderr=subprocess.PIPE) as command:
        assert any(b"allreduce of 4 B" in line for line in command.stderr)
        assert cluster.processes("node2.test")
        (itself,) = (each for each in cluster.processes() if each.cmdline()[: len(BENCH)] == BENCH)
        itself.kill()
    wait_until(lambda: not any(map(cluster.processes, (None, *cluster.hosts))), "the jobs to end")
