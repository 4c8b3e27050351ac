"""Refusals, faults, and what is left after them."""

import json
import os
import pty
import signal
import sys

import pytest

from halay._cluster import operations
from tests.launch.jobs import DEADLINE_SECONDS, read_until, wait_until


def make_image(folder, sshd):
    """This Python, with a script in place of sshd."""
    (folder / "bin").mkdir(parents=True)
    scripts = {"python3": f'exec {sys.executable} "$@"', "horovodrun": "", "sshd": sshd}
    for name, text in scripts.items():
        (folder / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / "bin" / name).chmod(0o755)
    return folder


def test_refusals_come_before_anything_is_made(site, tmp_path):
    cases = {
        ("Bad_Name",): "cannot name a cluster",
        ("a", "--image=absent"): "no local image named 'absent'. It has current.",
        ("a", f"--image={tmp_path}/absent"): "is not a folder",
        ("a", f"--image={site.storage}"): "neither bin/python3",
        ("a", f"--mount={tmp_path}/absent"): "absent is not a folder",
        ("a", f"--mount={site.storage}:{sys.prefix}"): "would hide the image",
        ("a", "--gpus=999"): "needs 1998 GPUs in all",
        ("a", "--shm-size=60T"): "MiB of memory",
        ("a", "--nodes=251"): "at most 250 nodes",
        ("a", "--namespace=ml"): "Only a Kubernetes cluster",
    }
    for arguments, complaint in cases.items():
        refused = site.run("create", *arguments)
        assert (refused.returncode, complaint in refused.stderr) == (2, True), refused.stderr
    assert site.output("create", "a", "--dry-run").count("--hostname") == 2
    assert site.clusters_on_disk() == [] and not site.keepers()


def test_failed_create_leaves_nothing(site, tmp_path):
    image = make_image(tmp_path / "image", "echo out of luck >&2; exit 1")
    failed = site.run("create", "tthvd", "--image", image)
    assert failed.returncode == 1 and "did not start. out of luck" in failed.stderr
    assert site.clusters_on_disk() == []
    wait_until(lambda: not site.keepers())


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_interrupted_create_leaves_nothing(site, tmp_path, number):
    with site.start("create", "tthvd", "--image", make_image(tmp_path / "image", "exec sleep 600")) as create:
        wait_until(lambda: site.command_lines().count("sleep 600") == 2)
        assert site.show("tthvd")["state"] == "Creating"
        create.send_signal(number)
        assert create.wait(DEADLINE_SECONDS) != 0
    wait_until(lambda: not site.processes())
    assert site.clusters_on_disk() == []


def test_failed_growth_is_taken_back(site, tmp_path):
    sshd = '[ "$(hostname)" = tthvd-2 ] && exit 1; exec "$(PATH=/usr/sbin:$PATH command -v sshd)" "$@"'
    site.create("tthvd", "--nodes=1", "--image", make_image(tmp_path / "image", sshd))
    assert "tthvd-2 did not start" in site.run("scale", "tthvd", "--nodes=3").stderr
    summary = site.show("tthvd")
    assert (summary["state"], summary["size"], len(summary["nodes"])) == ("Running", 1, 1)
    assert site.shell("tthvd", "cat /etc/mpi/hostfile") == "tthvd-0 slots=1\n"


def test_dead_node_is_shown_and_replaced(site, monkeypatch):
    def seen():
        status = operations.show("tthvd")
        return status.state, [(node.state, node.replacements, node.note) for node in status.nodes]

    site.create("tthvd")
    monkeypatch.setenv("HALAY_HOME", str(site.home))
    site.first_process("tthvd-1").kill()
    wait_until(lambda: seen() == ("Degraded", [("Running", 0, ""), ("Dead", 0, "It was killed.")]))
    wait_until(lambda: seen() == ("Running", [("Running", 0, ""), ("Running", 1, "")]))
    assert site.shell("tthvd", "ssh tthvd-1 hostname") == "tthvd-1\n"
    assert "dead, and to be replaced" in site.output("logs", "tthvd", "--node=1")


@pytest.mark.slow
def test_reboot_stop_and_delete(site):
    site.create("tthvd")
    site.shell("tthvd", "echo kept > ~/note; echo mine > data")
    assert "already" in site.run("create", "tthvd").stderr
    assert site.processes()
    site.keepers()[0].kill()
    wait_until(lambda: not site.processes())
    assert site.show("tthvd")["state"] == "Stopped"
    assert "halay cluster start tthvd" in site.run("exec", "tthvd", "--", "true").stderr
    assert json.loads(site.output("scale", "tthvd", "--nodes=3", "--json"))["state"] == "Stopped"

    away = site.storage.rename(site.storage.with_name("away"))
    assert "is not a folder" in site.run("start", "tthvd").stderr
    away.rename(site.storage)
    assert "tthvd is Running" in site.output("start", "tthvd")
    assert site.shell("tthvd", "cat ~/note", node=2) == "kept\n"

    saver = "trap 'echo saved > saved; exit' TERM; echo ready; while :; do sleep 0.1; done"
    with site.start("exec", "tthvd", "--", "sh", "-c", saver) as job:
        read_until(job.stdout.fileno(), b"ready")
        assert site.processes() and "tthvd is Stopped" in site.output("stop", "tthvd")
    wait_until(lambda: not site.processes())

    assert "Add --yes" in site.run("delete", "tthvd").stderr
    terminal, device = pty.openpty()
    for answer, left in ((b"\n", ["tthvd"]), (b"y\n", [])):
        os.write(terminal, answer)
        site.run("delete", "tthvd", stdin=device)
        assert site.clusters_on_disk() == left
    os.close(terminal)
    os.close(device)
    assert {path.name: path.read_text() for path in site.storage.iterdir()} == {"data": "mine\n", "saved": "saved\n"}
