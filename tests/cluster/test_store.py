import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from halay._cluster import access, files, images, jobs, operations, store
from halay._cluster.errors import ClusterError, NotFoundError
from halay._cluster.kubernetes.kubeconfig import Target, find_target
from halay._cluster.model import Cluster, Image, Mount, Node, NodeState, Phase, Spec, State, Status
from halay._cluster.node import job
from halay._cluster.request import Request
from tests.launch.jobs import DEADLINE_SECONDS

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A HALAY_HOME as format 1 has it."""
    monkeypatch.setenv("HALAY_HOME", str(tmp_path / "home"))
    return shutil.copytree(FIXTURES / "format1", tmp_path / "home")


def test_format_1_opens_whole(stored):
    image = Image("lab", "local", "/opt/lab", ["horovod", "pytorch"])
    mounts = [Mount("/srv/project", "/workspace"), Mount("/srv/sets", "/data", read_only=True)]
    spec = Spec("tthvd", "local", "pytorch", image, 2, 1, 1, 8 << 30, mounts, {"SEED": "1"})
    details = {
        "network": "127.43.249",
        "ssh_port": 30417,
        "master_port": 31999,
        "gpus": ["/dev/nvidia0", "/dev/nvidia1"],
    }
    assert store.read("tthvd") == Cluster(spec, "5f0c2a9e41d7b368", "2026-12-29T13:30:41+00:00", Phase.ON, details)
    assert operations.show("tthvd").state is State.STOPPED
    assert images.list_images()[:2] == [image, Image("node", "kubernetes", "registry.example/node:1", ["deepspeed"])]


def test_format_1_finds_its_kubernetes_at_a_new_address(stored, tmp_path, monkeypatch):
    (stored / "clusters/far").mkdir()
    shutil.copy(FIXTURES / "format1-kubernetes.json", stored / "clusters/far/cluster.json")
    config = {
        "contexts": [{"name": "lab", "context": {"cluster": "it"}}],
        "clusters": [{"name": "it", "cluster": {"server": "https://new.test", "certificate-authority-data": "Q0E="}}],
    }
    (path := tmp_path / "config").write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", str(path))
    cluster = store.read("far")
    target = find_target(cluster.spec, cluster.details)
    assert target[:4] == ((str(path),), "lab", "team", "https://new.test")
    assert cluster.details == Target(("/srv/kube/config",), "", "", "https://old.test:6443", target.authority).details()


def test_the_last_job_of_format_1_is_shown_and_a_later_format_refused(stored, tmp_path, monkeypatch):
    record = shutil.copytree(FIXTURES / "format1-job", tmp_path / ".halay-job") / "job.json"

    def on_node():
        command = [sys.executable, job.__file__, "show"]
        return subprocess.run(command, env=os.environ | {"HOME": str(tmp_path)}, capture_output=True, text=True)

    monkeypatch.setattr(access, "call", lambda *_, **__: json.loads(on_node().stdout))
    found = jobs.show_job("tthvd")
    assert (found.command, found.state, found.exit_code) == ("horovodrun -np 2 python train.py", "Failed", 3)
    assert (found.seconds, found.log) == (4.5, "950 images/s\n")
    assert found.throughput == [jobs.Series("images/s", [(2, 950)])]
    record.write_text(record.read_text().replace('"format": 1', '"format": 2'))
    assert "Use a newer Halay" in on_node().stderr


@pytest.mark.parametrize(
    ("text", "complaint"),
    [('{"format": 2}', "Use a newer Halay"), ('{"format": 1}', "damaged"), ("[]", "damaged"), ('{"for', "damaged")],
)
def test_unreadable_record_is_reported_and_left_alone(stored, text, complaint):
    record = stored / "clusters/other/cluster.json"
    record.parent.mkdir()
    record.write_text(text)
    (status,), (problem,) = operations.list_clusters()
    assert status.cluster.name == "tthvd"
    assert complaint in problem and str(record) in problem
    with pytest.raises(ClusterError, match=complaint):
        operations.delete("other")
    assert record.read_text() == text
    operations.delete("other", force=True)
    assert not record.parent.exists()


def test_a_copied_folder_never_stands_for_its_original(stored):
    original = stored / "clusters/tthvd"
    copy = shutil.copytree(original, original.with_name("backup"))
    record = (original / "cluster.json").read_text()
    (status,), (problem,) = operations.list_clusters()
    assert status.cluster.name == "tthvd" and str(copy) in problem
    for operation in (operations.stop, operations.delete):
        with pytest.raises(ClusterError, match="copied or renamed"):
            operation("backup")
    operations.delete("backup", force=True)
    assert not copy.exists() and (original / "cluster.json").read_text() == record


def test_each_node_has_its_own_log(stored):
    logs = stored / "clusters/tthvd/logs"
    logs.mkdir()
    (logs / "tthvd-1.log").write_text("stopping\n")
    assert operations.all_logs("tthvd") == {"tthvd-0": "", "tthvd-1": "stopping\n"}
    assert operations.log("tthvd", "1") == "stopping\n"


@pytest.mark.parametrize("output", ["", "Welcome"])
def test_a_login_that_ignores_its_command_is_explained(stored, tmp_path, monkeypatch, output):
    for program in ("ssh", "ssh-keygen"):
        (tmp_path / program).write_text(f"#!/bin/sh\nprintf '{output}'\n")
        (tmp_path / program).chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    status = Status(store.read("tthvd"), [Node("tthvd-0", NodeState.RUNNING)])
    with pytest.raises(ClusterError, match="tthvd-0 has not run the command.*bashrc"):
        access.call(status, "job.py", "show")


def test_create_adopts_no_folder(stored):
    (stored / "clusters/old/home").mkdir(parents=True)
    with pytest.raises(ClusterError, match="files of an earlier cluster"):
        operations.create(Request("old"))
    with pytest.raises(NotFoundError):
        operations.delete("old", force=True)
    assert (stored / "clusters/old/home").exists()


@pytest.mark.parametrize("name", ["..", ".", "", "tthvd/home", "../clusters/tthvd", "absent"])
def test_only_a_clusters_name_leads_to_it(stored, name):
    before = sorted(stored.rglob("*"))
    with pytest.raises(NotFoundError):
        operations.delete(name)
    assert sorted(stored.rglob("*")) == before


def test_home_follows_xdg(monkeypatch):
    monkeypatch.delenv("HALAY_HOME", raising=False)
    monkeypatch.setenv("HOME", "/home/me")
    for value, expected in (("/state", "/state/halay"), ("", "/home/me/.local/state/halay")):
        monkeypatch.setenv("XDG_STATE_HOME", value)
        assert files.home() == Path(expected)


def test_concurrent_commands(site):
    def at_once(*commands):
        with ExitStack() as stack:
            processes = [stack.enter_context(site.start(*command)) for command in commands]
            return [process.wait(DEADLINE_SECONDS) for process in processes]

    creates = [("create", name, "--nodes", 1) for name in ("same", "same", "same", "other")]
    assert sorted(at_once(*creates)) == [0, 0, 2, 2]
    assert at_once(("scale", "same", "--nodes", 2), ("scale", "same", "--nodes", 3), ("list",)) == [0, 0, 0]
    other, same = json.loads(site.output("list", "--json"))["clusters"]
    assert (other["state"], same["state"], len(site.keepers())) == ("Running", "Running", 2)
    assert site.shell("same", "cat /etc/mpi/hostfile") == same["hostfile"]
    assert len(same["nodes"]) == same["size"] == len(same["hostfile"].splitlines()) > 1
    assert sorted(at_once(*[("delete", "same", "--yes")] * 2)) == [0, 2]
    assert site.clusters_on_disk() == ["other"]
