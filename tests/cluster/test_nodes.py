"""What a local node is like from inside, for root and for an ordinary user."""

import os
import pty
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.pretend import GUEST
from tests.cluster.site import pretending
from tests.launch.jobs import DEADLINE_SECONDS, read_until, wait_until


@pytest.fixture(params=["as is", "not root"])
def users_site(request, site, tmp_path):
    if request.param == "not root":
        site.prefix = pretending(f"user={tmp_path}")
        for folder in (tmp_path, site.storage):
            os.chown(folder, GUEST, GUEST)
    return site


def test_nodes(users_site, tmp_path):
    site, user = users_site, GUEST if users_site.prefix else os.getuid()
    (tmp_path / "sets").mkdir()
    flags = ["--shm-size=48M", "--slots=2", f"--mount={tmp_path}/sets:/var/data/sets:ro", "--env", "NOTE='$x' `y`"]
    assert site.create("tthvd", *flags)["state"] == "Running"
    script = """
        id -u; hostname; pwd; echo "$NOTE"; command -v horovodrun; cat /etc/mpi/hostfile
        df --output=size -BM /dev/shm | tail -1 | tr -d ' '
        touch /dev/shm/mine /tmp/mine ~/ours result
        ssh tthvd-1 'hostname; ls -A /dev/shm /tmp/mine ~/ours 2>/dev/null || true'
        for folder in /var/data/sets /usr /etc /etc/mpi /; do touch $folder/new 2>/dev/null && echo wrote $folder; done
        bash -lc 'command -v python'
    """
    assert site.shell("tthvd", script).splitlines() == [
        *(str(user), "tthvd-0", "/workspace", "'$x' `y`", f"{sys.prefix}/bin/horovodrun"),
        *("tthvd-0 slots=2", "tthvd-1 slots=2", "48M", "tthvd-1", "/halay/home/ours", "", "/dev/shm:"),
        f"{sys.prefix}/bin/python",
    ]
    assert (site.storage / "result").stat().st_uid == user

    terminal, device = pty.openpty()
    with site.start("ssh", "tthvd", "--node", 1, stdin=device, stdout=device, stderr=device) as login:
        os.write(terminal, b"echo $(tty | cut -c-8) on $(hostname); exit 7\n")
        read_until(terminal, b"/dev/pts on tthvd-1")
        assert login.wait(DEADLINE_SECONDS) == 7
    os.close(terminal)
    os.close(device)

    if site.prefix:
        shutil.copy(Path(__file__).parents[1] / "launch/training.py", site.storage / "train.py")
        output = site.shell("tthvd", "horovodrun -np 3 --hostfile /etc/mpi/hostfile python train.py")
        assert sorted(line.split()[2] for line in output.splitlines()) == ["tthvd-0", "tthvd-0", "tthvd-1"]

    site.shell("tthvd", "mkdir -p ~/cache/deep; ln -s /workspace ~/link; chmod 500 ~/cache/deep ~/cache")
    assert site.processes()
    site.output("delete", "tthvd", "--yes")
    wait_until(lambda: not site.processes())
    assert site.clusters_on_disk() == [] and (site.storage / "result").exists()


def test_exec_and_ssh(site):
    summary = site.create("tthvd")
    words = ["a b", "$HOME", "`id`", "'\"", "; exit 3", "*", "--", "é\n"]
    assert site.output("exec", "tthvd", "--", "printf", "%s|", *words) == "".join(f"{word}|" for word in words)
    assert site.output("exec", "tthvd", "--", "cat", input=b"piped") == "piped"
    assert site.run("exec", "tthvd", "--", "sh", "-c", "exit 42").returncode == 42
    missing = site.run("exec", "tthvd", "--", "absent")
    assert (missing.returncode, missing.stderr) == (127, "tthvd-0: cannot run absent: No such file or directory\n")
    assert sorted(site.output("exec", "tthvd", "--all", "--", "hostname").split()) == ["tthvd-0", "tthvd-1"]
    assert "has no node '2'" in site.run("exec", "tthvd", "--node", 2, "--", "true").stderr

    *client, launcher = shlex.split(summary["ssh_command"])
    assert subprocess.check_output([*client, launcher, "hostname"]) == b"tthvd-0\n"
    subprocess.run(["scp", *client[1:], __file__, f"{launcher}:copied"], check=True)
    assert (site.storage / "copied").read_text() == Path(__file__).read_text()
    stranger = subprocess.run([*client, "-o", "PubkeyAuthentication=no", launcher, "true"], capture_output=True)
    assert b"Permission denied (publickey)" in stranger.stderr


@pytest.mark.slow
def test_each_node_has_its_own_gpus(site):
    def gpus_of(name, node):
        return site.shell(name, "cd /dev; ls nvidia*", node).split()

    site.prefix = pretending("gpus=5")
    assert site.create("first", "--gpus=2")["slots"] == 2
    site.create("second", "--gpus=1", "--nodes=1")
    assert gpus_of("first", 1) == ["nvidia2", "nvidia3", "nvidiactl"]
    assert gpus_of("second", 0) == ["nvidia4", "nvidiactl"]
    for command in (("create", "third", "--gpus=1"), ("scale", "second", "--nodes=2")):
        assert "this machine has 5, of which" in site.run(*command).stderr
    site.output("scale", "first", "--nodes=1")
    site.output("scale", "second", "--nodes=2")
    assert gpus_of("second", 1) == ["nvidia2", "nvidiactl"]
    assert site.clusters_on_disk() == ["first", "second"]
