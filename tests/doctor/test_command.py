import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from halay._cli.main import main
from halay._version import VERSION
from tests.launch.jobs import clean_environment
from tests.rig.cluster import Cluster, wait_until

pytest_plugins = ["tests.rig.fixtures"]

DOCTOR = [sys.executable, "-m", "halay", "doctor"]


class Report:
    def __init__(self, *arguments, prefix=(), folder=None, **variables):
        command, environment = [*prefix, *DOCTOR, *map(str, arguments)], clean_environment(**variables)
        result = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=environment, timeout=200)
        print(result.stdout, result.stderr)
        self.code, self.text, self.errors = result.returncode, result.stdout, result.stderr
        self._rows = [re.split(" {2,}", line) for line in self.text.partition("\n\n")[0].splitlines()]

    def column(self, title):
        return [row[self._rows[0].index(title)] for row in self._rows[1:]]


def addresses(cluster, *hosts):
    return [f"{cluster.address(host)} on {cluster.interface(host)}" for host in hosts]


def wait_until_empty(cluster):
    wait_until(lambda: not any(map(cluster.processes, (None, *cluster.hosts))), "all processes to end")


def test_this_machine_with_a_stand_in_for_nvidia_smi(tmp_path):
    program = tmp_path / "nvidia-smi"
    program.write_text('#!/bin/sh\nfor n in 0 1 2; do echo "GPU $n: Tesla T4 (UUID: GPU-$n)"; done\n')
    program.chmod(0o755)
    report = Report(PATH=str(tmp_path), CUDA_VISIBLE_DEVICES="0,2")
    assert (report.code, report.column("Halay")) == (0, [VERSION])
    assert report.column("GPUs")[0].startswith("2 x Tesla T4")
    assert "Packages: numpy " in report.text
    program.write_text("#!/bin/sh\necho Driver/library version mismatch; exit 18\n")
    assert "nvidia-smi fails (Driver/library version mismatch)" in Report(PATH=str(tmp_path)).text


def test_healthy_hosts(cluster, tmp_path):
    (tmp_path / "train.py").write_text("pass")
    (tmp_path / "hosts").write_text("node1.test\nguest@node2.test port=2222\nnode3.test\nnode1.test\n")
    report = Report("\N{EN DASH}hostfile", "hosts", "train.py", prefix=cluster.prefix("node1"), folder=tmp_path)
    assert (report.code, report.errors) == (0, "")
    assert report.column("network") == addresses(cluster, *cluster.hosts)
    assert all("bit/s" in cell for cell in report.column("receives"))
    assert "All 3 hosts are ready." in report.text
    wait_until_empty(cluster)


def test_bad_logins_hide_no_other_result(cluster):
    report = Report("down.test,node1.test,keyless@node2.test,nameless.test,node3.test", prefix=cluster.prefix())
    assert (report.code, report.column("login")) == (1, ["FAILED", "ok", "FAILED", "FAILED", "ok"])
    assert report.column("network")[1::3] == addresses(cluster, "node1", "node3")
    for expected in (
        "down.test: .*does not answer",
        "node2.test: .*ssh-copy-id keyless@node2.test",
        "nameless.test: .*spelling",
    ):
        assert re.search(expected, report.text)


def test_port_identity_and_interface_flags(cluster):
    assert "refuses the connection" in Report("-p", 2200, "node1.test", prefix=cluster.prefix()).text
    key = cluster.home / ".ssh/id_ed25519"
    moved = key.rename(key.with_name("moved"))
    try:
        flags = ["-i", "~/.ssh/moved", "--network-interface", "ens1,eth3", "-H", ",".join(cluster.hosts)]
        report = Report(*flags, prefix=cluster.prefix(), HOME="/run/rig/home")
    finally:
        moved.rename(key)
    one, three = addresses(cluster, "node1", "node3")
    assert (report.code, report.column("network")) == (1, [one, "FAILED", three])
    assert "no working interface named ens1 or eth3" in report.text


@pytest.mark.slow
def test_a_partition(cluster):
    cluster.cut("node2.test", "node3.test")
    report = Report(",".join(cluster.hosts), prefix=cluster.prefix())
    one, three = addresses(cluster, "node1", "node3")
    assert (report.code, report.column("network")) == (1, [one, "FAILED", three])
    assert "node2.test: it cannot reach node3.test, and node3.test cannot reach it" in report.text


def test_a_slow_link_is_measured(cluster):
    cluster.shape("20mbit")
    report = Report("node1.test,node2.test", prefix=cluster.prefix())
    rates = [float(re.fullmatch(r"(\S+) Mbit/s WARNING", cell)[1]) for cell in report.column("receives")]
    assert report.code == 0 and all(0.5 < rate < 40 for rate in rates)


@pytest.mark.slow
def test_a_path_that_loses_large_packets(cluster):
    rule = f"ip saddr {cluster.address('node1')} meta length gt 1000 drop"
    cluster.run(["nft", f"table inet mtu {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}"], "node2")
    try:
        report = Report("node1.test,node2.test", prefix=cluster.prefix())
    finally:
        cluster.run(["nft", "delete table inet mtu"], "node2")
    assert (report.code, report.column("receives")[1]) == (1, "FAILED") and "MTU" in report.text


def test_a_login_that_hangs(cluster):
    (start_up := cluster.home / ".ssh/rc").write_text("echo Welcome; sleep 99")
    try:
        report = Report("node1.test", "--start-timeout", 1, prefix=cluster.prefix())
    finally:
        start_up.unlink()
    assert report.code == 1 and "node1.test: it was silent for 1 s" in report.text


def test_hosts_whose_files_differ(tmp_path):
    job, site, python = tmp_path / "shared/job", tmp_path / "site", Path(sys.executable)
    job.mkdir(parents=True)
    site.mkdir()
    (job / "train.py").write_text("new")
    with Cluster(6) as cluster:
        hide = "mount -t tmpfs empty"
        changes = {
            "node1": f"{hide} {job}",
            "node2": f"{hide} {job} && echo old > {job}/train.py",
            "node3": f"{hide} {job.parent}",
            "node4": f"{hide} {site} && mkdir {site}/numpy-0.1.dist-info && cd {site}/numpy* && "
            "printf 'Name: numpy\\nVersion: 0.1\\n' > METADATA",
            "node5": f"{hide} {python.parent}",
            "node6": f"{hide} {site} && mkdir {site}/halay && cd {site}/halay && touch __init__.py && "
            "echo 'VERSION = \"0.0.0\"' > _version.py",
        }
        for host, change in changes.items():
            cluster.run(["sh", "-c", change], host)
        report = Report(",".join(changes), "train.py", prefix=cluster.prefix(), folder=job, PYTHONPATH=str(site))
    assert report.code == 1
    assert report.column("files") == ["FAILED", "FAILED", "FAILED", "ok", "-", "-"]
    assert report.column("Python")[4] == "FAILED" and report.column("Halay")[5] == "0.0.0 FAILED"
    for expected in (
        f"node1: it cannot read {job}/train.py (No such file",
        f"node2: its {job}/train.py differs from this machine's",
        f"node3: it cannot enter the working folder {job}",
        "node4: it has numpy 0.1",
        f"has no {python}",
    ):
        assert expected in report.text


@pytest.mark.slow
def test_a_host_that_dies_during_the_checks(cluster):
    cluster.cut("node1.test", "node2.test")  # Keeps the probes waiting.
    command = [*cluster.prefix(), *DOCTOR, ",".join(cluster.hosts)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as doctor:
        listeners = ["ss", "--listening", "--tcp", "--processes"]
        wait_until(lambda: "python" in cluster.run(listeners, "node1"), "the examiner to listen")
        for process in cluster.processes("node1"):
            process.kill()
        text = doctor.communicate(timeout=100)[0]
    assert doctor.returncode == 1 and "1 of 3 hosts is not ready" in text
    assert all(address in text for address in addresses(cluster, "node2", "node3"))


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_nothing_outlives_doctor(cluster, sent, code):
    with subprocess.Popen([*cluster.prefix(), *DOCTOR, "node1.test,down.test"], stderr=subprocess.PIPE) as doctor:
        wait_until(lambda: any("python" in process.name() for process in cluster.processes("node1")), "the examiner")
        doctor.send_signal(sent)
        assert (doctor.wait(60), doctor.stderr.read()) == (code, b"")
    wait_until_empty(cluster)


def test_an_allocation_is_visited_through_srun(slurm):
    key = slurm.cluster.home / ".ssh/id_ed25519"
    moved = key.rename(key.with_name("moved"))
    try:
        report = Report(prefix=[*slurm.prefix(), "salloc", "--nodes=2"])
        outside = Report("node3", prefix=[*slurm.prefix(), "salloc", "--nodes=2"])
    finally:
        moved.rename(key)
    assert (report.code, report.column("network")) == (0, addresses(slurm.cluster, "node1", "node2"))
    assert outside.code == 2 and "node3" in outside.errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("localhost:x", "'localhost:x' in the host list"),
        ("-H localhost python train.py", "one list of hosts"),
        ("--hostfile /no/such/file", "cannot read the hostfile"),
        ("--autotune", "--autotune is not a flag of halay doctor"),
        ("-np 3 localhost:2", "only 2 slots"),
    ],
)
def test_misuse_exits_with_2(arguments, message, capsys):
    assert main(["doctor", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
