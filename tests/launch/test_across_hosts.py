"""Whole jobs on SSH hosts, from the command line to the result."""

import time

import pytest

from tests.launch.jobs import last_line, output_of, python
from tests.launch.remote import TRAINING, everywhere, run_on, sorted_lines, trained
from tests.rig.cluster import Cluster


def test_training_on_a_confusing_network_equals_a_single_process(cluster):
    """Interface names differ, every docker0 has the same address, and a host's own name resolves to 127.0.1.1."""
    result = run_on(cluster, "-H", "node1.test:2,node2.test,node3.test", *TRAINING, host="node2.test")
    assert result.stderr == b""
    assert sorted_lines(result.stdout) == trained(["node1.test", "node1.test", "node2.test", "node3.test"])


def test_exit_7_while_a_peer_on_another_host_waits_in_a_collective(cluster):
    code = """
    import numpy, halay.numpy as hvd
    hvd.init()
    if rank == 1:
        sys.exit(7)
    hvd.allreduce(numpy.ones(1))
    """
    result = run_on(cluster, "-H", "node1.test,node2.test", *python(code))
    assert (result.returncode, last_line(result.stderr)) == (7, "halay: rank 1 (node2.test) exited with code 7.")
    assert everywhere(cluster) == []


@pytest.mark.slow
def test_a_large_allreduce_needs_no_room_in_dev_shm():
    code = """
    import numpy, halay.numpy as hvd
    hvd.init()
    values = numpy.arange(2**25, dtype="int32")
    print(os.statvfs("/dev/shm").f_blocks * os.statvfs("/dev/shm").f_frsize, values.nbytes)
    print(numpy.array_equal(hvd.allreduce(values * (rank + 1), op=hvd.Sum), values * 6))
    """
    with Cluster(2, shm_size="1m") as cluster:
        result = run_on(cluster, "-H", "node1.test:2,node2.test", *python(code))
    assert [output_of(rank, result.stdout) for rank in range(3)] == [[b"1048576 134217728", b"True"]] * 3


@pytest.mark.slow
def test_32_hosts():
    """`pytest -m slow -k 32_hosts -s` shows the time. The soft limit is below what 32 connections need."""
    limited = ["sh", "-c", 'ulimit -Sn 48; exec "$@"', "sh"]
    with Cluster(32) as cluster:
        began = time.monotonic()
        result = run_on(cluster, "-H", ",".join(cluster.hosts), "hostname", before=limited)
        print(f"32 hosts started, ran `hostname` and ended in {time.monotonic() - began:.1f} s")
        assert [output_of(rank, result.stdout) for rank in range(32)] == [[host.encode()] for host in cluster.hosts]
        assert (result.returncode, everywhere(cluster)) == (0, [])


def test_a_hard_limit_on_descriptors_is_reported_before_any_login(cluster):
    hosts = ",".join(f"n{number}.test" for number in range(1000))
    result = run_on(cluster, "-H", hosts, "true", before=["sh", "-c", 'ulimit -n 1024; exec "$@"', "sh"])
    assert last_line(result.stderr).startswith("halay: 1000 hosts need 2064 open files, but the limit is 1024.")
