"""The part of the benchmark that makes two hosts."""

import os
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from halay._bench.allreduce import AllreduceResult
from halay._bench.figures import Figure
from halay._bench.hosts import ADDRESSES, INTERFACE, NoHosts, two_hosts
from halay._bench.link import link_shares
from tests.bench.test_command import BENCH, bench, is_alive
from tests.requirements import unavailable


@pytest.fixture(scope="module")
def can_make_hosts():
    try:
        with two_hosts(1000):
            pass
    except NoHosts as reason:
        unavailable(str(reason))


def with_unshare(folder, script):
    """A PATH on which `unshare` runs that script first."""
    path = folder / "unshare"
    path.write_text(f'#!/bin/sh\n{script}\nexec {shutil.which("unshare")} "$@"\n')
    path.chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


@pytest.mark.parametrize("is_privileged", [True, False])
def test_the_hosts_have_one_shaped_link_and_no_way_out(can_make_hosts, is_privileged, tmp_path, monkeypatch):
    if not is_privileged:
        if subprocess.run(["unshare", "--user", "--map-root-user", "true"], capture_output=True).returncode:
            pytest.skip("user namespaces are not allowed")
        script = '[ "$1" = --net ] && [ /proc/self/ns/user -ef /proc/$PPID/ns/user ] && exit 1'
        monkeypatch.setenv("PATH", with_unshare(tmp_path, script))
    look = "PATH=$PATH:/usr/sbin; uname -n; readlink /proc/self/ns/user; ip route; tc qdisc show dev " + INTERFACE
    with two_hosts(250) as hosts:
        for number, host in enumerate(hosts):
            name, user, route, queue = subprocess.check_output([*host, "sh", "-c", look], text=True).splitlines()
            assert name == f"host{number + 1}.test"
            assert is_privileged or user != os.readlink("/proc/self/ns/user")
            assert route.startswith(f"10.0.0.0/24 dev {INTERFACE}") and ADDRESSES[number] in route
            assert "tbf" in queue and "rate 250Mbit" in queue
    assert not any(psutil.pid_exists(int(host[1].removeprefix("--target="))) for host in hosts)


@pytest.mark.slow
def test_measures_between_two_hosts(can_make_hosts, tmp_path):
    finished, results = bench(tmp_path, "--parts=hosts --link-sizes=4,4MiB --link-mbit=500 --models=deep")
    assert finished.returncode == 0, finished.stdout
    hosts = results["hosts"]
    shares = {row["contestant"]: row for row in hosts["link_shares"] if row["size"] == 4 << 20}
    assert list(shares) == ["halay.torch", "Gloo", "TCP"]
    # However loaded the machine, nobody is faster than the link, and a flat ring of four sends half as much again.
    assert all(0 < row["of_nominal_rate"]["median"] < 1.05 for row in shares.values())
    assert shares["Gloo"]["of_nominal_rate"]["median"] < 0.7
    assert f"{shares['halay.torch']['of_limit']['median']:.1%}" in finished.stdout
    (step,) = hosts["step_ratios"]
    assert (step["contestant"], step["compared_with"], step["model"]) == ("Gloo", "halay.torch", "deep")
    assert f"{step['ratio']['median']:.2f} (" in finished.stdout


def test_says_why_it_cannot_make_hosts(can_make_hosts, tmp_path):
    path = with_unshare(tmp_path, "echo Operation not permitted >&2; exit 1")
    finished, results = bench(tmp_path, "--parts=hosts", environment={"PATH": path})
    assert (finished.returncode, results["hosts"]) == (1, None)
    assert "Not measured: hosts: can't make a network namespace (Operation not permitted). Run as" in finished.stdout


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda ending: ending.name)
def test_neither_hosts_nor_ranks_outlive_the_run(can_make_hosts, ending):
    arguments = ["--parts=hosts", "--peers=none", "--turn-seconds=600"]
    with subprocess.Popen([*BENCH, *arguments], stderr=subprocess.PIPE, text=True) as command:
        assert any("allreduce of 4 B" in line for line in command.stderr)
        descendants = psutil.Process(command.pid).children(recursive=True)
        command.send_signal(ending)
    assert len(descendants) >= 12
    deadline = time.monotonic() + 30
    while survivors := list(filter(is_alive, descendants)):
        assert time.monotonic() < deadline, survivors
        time.sleep(0.05)


def test_shares_of_the_link():
    times = {"ours": [2, 4], "TCP": [1.25, 2]}
    ours, tcp = link_shares([AllreduceResult(name, 125_000_000, Figure.of(each)) for name, each in times.items()], 1000)
    assert (ours.of_limit.repeats, ours.of_nominal_rate.repeats) == ((0.625, 0.5), (0.5, 0.25))
    assert (tcp.of_limit.repeats, tcp.of_nominal_rate.repeats) == ((1, 1), (0.8, 0.5))
