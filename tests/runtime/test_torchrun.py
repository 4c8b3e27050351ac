"""init() under torchrun, and with only its variables."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.runtime.launchers import TOUR, check, check_success, launch, scenario

pytest.importorskip("torch")

slow = pytest.mark.slow
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
STATIC = "--master-addr=node1.test --node-rank={node}"
# The rig's hosts resolve their own names to loopback, as Debian's do, and so cannot tell which is the endpoint.
C10D = "--rdzv-backend=c10d --rdzv-endpoint=node1.test:29400 --rdzv-id=job --rdzv-conf=is_host={is_first}"


def together(*jobs):
    with ThreadPoolExecutor(len(jobs)) as threads:
        results = list(threads.map(lambda job: job(), jobs))
    assert [result.returncode for result in results] == [0] * len(jobs)
    return "".join(result.stdout for result in results)


def torchrun(cluster, hosts, flags, *words, **options):
    def on(node, host):
        own = f"--nnodes=2 --nproc-per-node={hosts.count(host)} {flags.format(node=node, is_first=int(not node))}"
        variables = {"GLOO_SOCKET_IFNAME": cluster.interface(f"node{host}")} if "beside_torch" in words else {}
        command = [*TORCHRUN, *own.split(), *scenario(*words)]
        return lambda: launch(cluster, *command, host=f"node{host}", **options, **variables)

    return together(on(0, "1"), on(1, "2"))


def by_hand(cluster, hosts, *words):
    def on(rank, host):
        variables = {"RANK": str(rank), "TEST_RANK": str(rank), "WORLD_SIZE": str(len(hosts))}
        variables |= {"MASTER_ADDR": "node1.test", "MASTER_PORT": "29500"}
        if "beside_torch" in words:
            variables["GLOO_SOCKET_IFNAME"] = cluster.interface(f"node{host}")
        return lambda: launch(cluster, *scenario(*words), host=f"node{host}", **variables)

    return together(*(on(rank, host) for rank, host in enumerate(hosts)))


def test_one_host(cluster):
    result = launch(cluster, *TORCHRUN, "--standalone", "--nproc-per-node=3", *scenario("tour"), host="node1")
    check_success(result, "111", TOUR)


@pytest.mark.parametrize("flags", [STATIC, C10D], ids=["static", "c10d"])
@slow
def test_two_hosts(cluster, flags):
    check(torchrun(cluster, "112", flags, "tour"), "112", TOUR)


@slow
@pytest.mark.parametrize("first", ["halay", "torch"])
def test_beside_the_scripts_own_process_group(cluster, first):
    check(torchrun(cluster, "12", STATIC, "beside_torch", first), "12", ("all", "again"))


@pytest.mark.parametrize("first", ["halay", "torch"])
@slow
def test_the_variables_alone_beside_a_process_group(cluster, first):
    check(by_hand(cluster, "12", "beside_torch", first), "12", ("all", "again"))


@slow
def test_the_variables_alone_on_one_host(cluster):
    check(by_hand(cluster, "111", "tour"), "111", TOUR)


@slow
@pytest.mark.parametrize("flags", [STATIC, C10D], ids=["static", "c10d"])
def test_a_restart(cluster, tmp_path, flags):
    check(torchrun(cluster, "12", f"{flags} --max-restarts=3", "restart", cwd=tmp_path), "12")
