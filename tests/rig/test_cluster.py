"""The other tests prove nothing unless the cluster is what it claims to be."""

import signal
import subprocess
import sys

import psutil
import pytest

from tests.rig.cluster import Cluster, require_cluster, wait_until

pytest_plugins = ["tests.rig.fixtures"]


def reaches(cluster, source, target):
    connect = f"import socket; socket.create_connection(({cluster.address(target)!r}, 22), 1)"
    return not subprocess.run([*cluster.prefix(source), sys.executable, "-c", connect], capture_output=True).returncode


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_hosts_take_a_key_login_and_have_a_confusing_network(cluster):
    for host in cluster.hosts:
        output = cluster.run(["ssh", host, "hostname; hostname -i; ip -brief -4 address; ip route show default"])
        name, own_address, _, docker, interface = output.splitlines()
        assert (name, own_address) == (host, "127.0.1.1")
        assert docker.startswith("docker0") and "172.17.0.1/16" in docker
        assert interface.startswith(cluster.interface(host)) and cluster.address(host) in interface
    assert len({cluster.interface(host) for host in cluster.hosts}) == 3
    assert cluster.run(["ssh", "-p", "2222", "guest@node2.test", "echo $USER"], "node1.test") == "guest\n"
    with pytest.raises(RuntimeError, match="Permission denied.*password"):
        cluster.run(["ssh", "-o", "BatchMode=yes", "keyless@node1.test", "true"])


def test_a_second_cluster_is_apart_from_the_first(cluster):
    with Cluster(1, plain=True, shm_size="1m") as plain:
        assert plain.run(["hostname", "-i"], "node1.test").strip() == plain.address("node1.test")
        assert plain.run(["ls", "/sys/class/net"], "node1.test").split() == ["eth0", "lo"]
        assert plain.run(["df", "--output=size", "/dev/shm"], "node1.test").split()[1] == "1024"
        plain.run(["touch", "/dev/shm/mine"], "node1.test")
        assert plain.run(["ls", "/dev/shm"]) == cluster.run(["ls", "/dev/shm"], "node1.test") == ""


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGINT, 7), (signal.SIGTERM, -15), (signal.SIGKILL, -9)])
def test_signals_and_exit_codes_pass_through_the_prefix(cluster, tmp_path, sent, code):
    script = (
        "import os, signal, time; signal.signal(2, lambda *_: os._exit(7));"
        "print(os.getpid(), os.getcwd(), flush=True); time.sleep(99)"
    )
    command = [*cluster.prefix("node2.test"), sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path) as process:
        pid, folder = process.stdout.readline().split()
        assert folder == str(tmp_path)
        assert cluster.processes("node2.test") == [cluster.process(int(pid))]
        assert cluster.processes("node1.test") == cluster.processes() == []
        process.send_signal(sent)
        assert process.wait(30) == code
    wait_until(lambda: not cluster.processes("node2.test"), "the command to end")


def test_cuts_and_limits_come_and_go(cluster):
    one, two, three = cluster.hosts
    cluster.cut(one, two)
    assert not reaches(cluster, two, one) and reaches(cluster, one, three) and reaches(cluster, None, one)
    cluster.cut(three)
    assert not reaches(cluster, None, three)
    cluster.heal(three)
    assert reaches(cluster, None, three) and not reaches(cluster, one, two)
    cluster.shape("10mbit")
    assert "rate 10Mbit" in cluster.run(["tc", "qdisc"], two)
    cluster.reset()
    assert reaches(cluster, one, two) and "tbf" not in cluster.run(["tc", "qdisc"], two)


def test_nothing_outlives_a_killed_test():
    require_cluster()
    script = (
        "from tests.rig.cluster import Cluster\n"
        "with Cluster(1) as cluster:\n"
        "    cluster.run(['ssh', 'node1.test', 'setsid sleep 99 >/dev/null 2>&1 &'])\n"
        "    input('up\\n')"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as test:
        assert test.stdout.readline() == b"up\n"
        started = psutil.Process(test.pid).children(recursive=True)
        assert len(started) >= 5  # unshare, the first process, two sshd and sleep
        test.kill()
    wait_until(lambda: not any(map(is_alive, started)), "the cluster to end")
