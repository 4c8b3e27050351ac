"""Ranks get what torchrun would give them."""

import json
import socket
import sys
from pathlib import Path

import psutil
import pytest

import halay
from halay._config import Launcher, find_launcher
from tests.launch.jobs import HALAY_RUN, clean_environment, output_of, python, read_until, run, started
from tests.launch.remote import run_on, sorted_lines
from tests.launch.test_mpirun import environment  # noqa: F401
from tests.launch.test_options import job_for

DISTRIBUTED = [sys.executable, str(Path(__file__).with_name("distributed.py"))]
SHOW = [sys.executable, "-Sc", "import json, os; print(json.dumps(dict(os.environ)))"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--no-python"]
PLACE = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE ROLE_RANK ROLE_WORLD_SIZE ROLE_NAME"
OUTER = {
    **dict.fromkeys(PLACE.split(), "9"),
    **{"MASTER_ADDR": "outer.test", "MASTER_PORT": "9", "TORCHELASTIC_RUN_ID": "9", "TORCHELASTIC_RESTART_COUNT": "9"},
    **{"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_ERROR_FILE": "error.json"},
}
PLACES_ON_TWO_HOSTS = ["0 3 0 2 0 2 0 3 default", "1 3 1 2 0 2 1 3 default", "2 3 0 1 1 2 2 3 default"]


def shown(result, names):
    """These variables of each rank of SHOW, with a dash for one that is not set."""
    assert result.returncode == 0, result.stderr.decode()
    ranks = [json.loads(line.partition(":")[2]) for line in sorted_lines(result.stdout)]
    return [" ".join(variables.get(name, "-") for name in names.split()) for variables in ranks]


def trained(size, first=0):
    return [f"[{rank}]<stdout>:trained from step {first} with {size} ranks" for rank in range(size)]


def test_the_variables_of_one_host_replace_those_of_an_outer_torchrun():
    result = run("-np", "2", *SHOW, env=clean_environment(**OUTER))
    assert shown(result, PLACE) == ["0 2 0 2 0 1 0 2 default", "1 2 1 2 0 1 1 2 default"]
    names = "MASTER_ADDR GLOO_SOCKET_IFNAME TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS"
    assert (
        shown(result, f"{names} TORCHELASTIC_USE_AGENT_STORE TORCHELASTIC_ERROR_FILE") == ["127.0.0.1 lo 0 0 - -"] * 2
    )
    first, second = shown(result, "MASTER_PORT TORCHELASTIC_RUN_ID")
    assert first == second and "9" not in first.split()


def test_what_the_user_set_stands_but_not_for_a_launcher_inside_the_job():
    mine = clean_environment(MASTER_ADDR="mine.test", GLOO_SOCKET_IFNAME="eth7")
    names = "MASTER_ADDR MASTER_PORT GLOO_SOCKET_IFNAME"
    result = run("-np", "1", "MASTER_PORT=7", *SHOW, env=mine)
    assert shown(result, names) == ["mine.test 7 eth7"]
    inner, _ = job_for("-H a.test,b.test x", **json.loads(output_of(0, result.stdout)[0]))
    assert [inner.environment.get(name) for name in [*names.split(), "TP_SOCKET_IFNAME"]] == [None, None, "eth7", None]


def test_a_loopback_master_is_of_no_use_to_several_hosts():
    job, notices = job_for("-H a.test,b.test x", MASTER_ADDR="localhost")
    assert "MASTER_ADDR" not in job.environment
    assert notices == ["ignoring MASTER_ADDR=localhost: the job has several hosts."]


def test_the_port_is_held_but_nothing_listens():
    with started("-np", "1", "sh", "-c", "echo $MASTER_PORT; exec sleep 600") as job:
        port = int(output_of(0, read_until(job.stdout.fileno(), b"\n"))[0])
        launcher = psutil.Process(job.pid)
        assert not [each for each in (launcher, *launcher.children(recursive=True)) if each.net_connections("inet")]
        with socket.socket() as stranger, pytest.raises(OSError, match="in use"):
            stranger.bind(("127.0.0.1", port))
        socket.create_server(("", port)).close()  # With SO_REUSEADDR, as torch's store does.


def test_elastic_workers_get_none():
    result = run("-np", "1", "--min-np", "1", *SHOW, env=clean_environment(**OUTER))
    assert set(shown(result, " ".join(OUTER))[0].split()) == {"-"}


def test_a_function_gets_them():
    def place():
        import os

        return os.environ["RANK"], os.environ["MASTER_ADDR"]

    assert halay.run(place, np=2) == [("0", "127.0.0.1"), ("1", "127.0.0.1")]


def test_our_variables_are_not_taken_for_torchruns():
    ours = json.loads(output_of(1, run("-np", "2", *SHOW).stdout)[0])
    assert find_launcher(ours) is Launcher.HALAY
    assert find_launcher(ours | OUTER) is Launcher.TORCHRUN
    del ours["HALAY_RENDEZVOUS"]
    assert find_launcher(ours) is Launcher.NONE
    assert find_launcher(ours | {"OMPI_COMM_WORLD_RANK": "1"}) is Launcher.OPEN_MPI


@pytest.mark.slow
def test_plain_gloo_trains_on_a_confusing_network(cluster):
    """Interface names differ, every docker0 has the same address, and a host's own name resolves to 127.0.1.1."""
    result = run_on(cluster, "-H", "localhost,node1.test", *DISTRIBUTED, host="node2.test")
    assert sorted_lines(result.stdout) == trained(2), result.stderr.decode()


def test_the_variables_of_several_hosts(cluster):
    result = run_on(cluster, "-H", "node3.test:2,node1.test", *SHOW)
    assert shown(result, PLACE) == PLACES_ON_TWO_HOSTS
    assert len(set(shown(result, "MASTER_PORT TORCHELASTIC_RUN_ID"))) == 1
    assert shown(result, "MASTER_ADDR GLOO_SOCKET_IFNAME NCCL_SOCKET_IFNAME") == [
        f"{cluster.address('node3.test')} {cluster.interface(f'node{n}.test')} -" for n in (3, 3, 1)
    ]


@pytest.mark.slow
def test_an_address_is_chosen_by_trying_it_unless_the_user_names_an_interface(cluster):
    """Both hosts get a card on a subnet that sorts first, and that leads nowhere."""
    hosts = cluster.hosts[:2]
    for n, host in enumerate(hosts, 1):
        script = f"ip link add dead up type veth peer name end; ip link set end up; ip addr add 10.1.0.{n}/24 dev dead"
        cluster.run(["sh", "-ec", script], host)
    try:
        names = "MASTER_ADDR GLOO_SOCKET_IFNAME NCCL_SOCKET_IFNAME"
        found = run_on(cluster, "-H", ",".join(hosts), *SHOW)
        assert shown(found, names) == [f"{cluster.address(hosts[0])} {cluster.interface(host)} -" for host in hosts]
        named = run_on(cluster, "-H", ",".join(hosts), "--network-interface", "dead", *SHOW)
        assert shown(named, names) == ["10.1.0.1 dead =dead"] * 2
        assert b"starting the ranks, although node2.test cannot reach node1.test (10.1.0.1 on dead" in named.stderr
    finally:
        for host in hosts:
            cluster.run(["ip", "link", "delete", "dead"], host)


@pytest.mark.slow
def test_plain_gloo_trains_in_a_slurm_allocation(slurm):
    result = run_on(slurm, *DISTRIBUTED, before=["salloc", "--quiet", "--nodes=2", "--ntasks=3"])
    assert sorted_lines(result.stdout) == trained(3), result.stderr.decode()


def test_the_variables_through_mpirun(cluster, environment):  # noqa: F811
    result = run_on(cluster, "--mpi", "-H", "node3.test:2,node1.test", *SHOW, env=environment | OUTER)
    assert shown(result, PLACE) == PLACES_ON_TWO_HOSTS
    assert shown(result, "MASTER_ADDR GLOO_SOCKET_IFNAME") == [
        f"{cluster.address('node3.test')} {cluster.interface(f'node{n}.test')}" for n in (3, 3, 1)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("hosts", ["localhost:2", "node1.test,node2.test"])
def test_plain_gloo_trains_through_mpirun(cluster, environment, hosts):  # noqa: F811
    """The launcher's host is listed last, and Open MPI gives it rank 0."""
    result = run_on(cluster, "--mpi", "-H", hosts, *DISTRIBUTED, env=environment, host="node2.test")
    assert sorted_lines(result.stdout) == trained(2), result.stderr.decode()


@pytest.mark.slow
def test_two_jobs_at_once_and_one_inside_torchrun(cluster):
    inner = [*HALAY_RUN, "-np", "2", *DISTRIBUTED]
    result = run(*inner, launcher=[*cluster.prefix("node1.test"), *TORCHRUN])
    assert sorted_lines(result.stdout) == sorted(trained(2) * 2), result.stderr.decode()


@pytest.mark.slow
def test_torchrun_inside_our_job_gives_the_ranks(cluster):
    code = """
    import numpy, halay.numpy as hvd
    hvd.init()
    os.write(1, b"%d\\n" % hvd.allreduce(numpy.ones(1), op=hvd.Sum)[0])
    """
    result = run_on(cluster, "-np", "1", *TORCHRUN, *python(code), host="node1.test")
    assert output_of(0, result.stdout) == [b"2", b"2"], result.stderr.decode()


@pytest.mark.slow
def test_the_places_are_those_that_torchrun_gives(cluster):
    script = ["sh", "-c", "echo " + " ".join(f"${name}" for name in [*PLACE.split(), "TORCHELASTIC_RESTART_COUNT"])]
    theirs = cluster.run([*TORCHRUN, *script], "node1.test").splitlines()
    ours = run("-np", "2", *script).stdout
    assert [output_of(rank, ours)[0].decode() for rank in range(2)] == sorted(theirs)
