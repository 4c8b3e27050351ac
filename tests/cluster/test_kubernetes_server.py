"""The Kubernetes provider against a real control plane. One test is fast, so that a quick run starts it only once."""

import base64
import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest
import yaml

from halay._cluster import jobs, operations, store
from halay._cluster.errors import BadRequestError, ClusterError
from halay._cluster.jupyter import Labs
from halay._cluster.kubernetes import api, states
from halay._cluster.model import State
from halay._cluster.request import Request
from tests.cluster.site import Site
from tests.launch.jobs import DEADLINE_SECONDS, read_until
from tests.requirements import require_programs
from tests.rig.cluster import wait_until
from tests.rig.kubernetes import ControlPlane, path_of
from tests.rig.kubernetes_kubelet import BARE_IMAGE, IMAGE, Kubelet, Pretence
from tests.rig.kubernetes_pods import Sandboxes

HERE = Path(__file__).parent
MACHINES = {"cpu.test": 0, "gpu1.test": 4, "gpu2.test": 3}


class User:
    """Has a namespace, a kubeconfig and a HALAY_HOME, for this process and for `halay cluster`."""

    def __init__(self, plane, site):
        self.plane, self.site = plane, site
        self.namespace = f"team-{os.urandom(4).hex()}"
        self.kubeconfig = site.home.parent / "kubeconfig"
        plane.add_namespace(self.namespace)
        self.log_in()

    def log_in(self, user="admin", **changes):
        self.kubeconfig.write_text(json.dumps(self.plane.kubeconfig(user, self.namespace, **changes)))
        api._clients.clear()

    def objects(self):
        kinds = ("statefulsets", "pods", "services", "configmaps", "secrets", "persistentvolumeclaims")
        return {
            f"{kind}/{each['metadata']['name']}" for kind in kinds for each in self.plane.items(kind, self.namespace)
        }

    def request(self, method, plural, name, body=None):
        return self.plane.request(method, path_of(plural, self.namespace, name), body)

    def add(self, plural, name, **fields):
        self.plane.add(plural, self.namespace, name, **fields)

    def is_refused(self, field, match, **wishes):
        before = self.objects(), store.names()
        with pytest.raises(BadRequestError if field else ClusterError, match=match) as refusal:
            create(**wishes)
        assert getattr(refusal.value, "field", None) == field
        assert (self.objects(), store.names()) == before


def create(name="a", **wishes):
    return operations.create(Request(name, **{"provider": "kubernetes", "image": IMAGE} | wishes))


def seen(name="a"):
    return [(node.state, node.note) for node in operations.show(name).nodes]


def tunnels(site):
    commands = (process.info["cmdline"] or () for process in psutil.process_iter(["cmdline"]))
    return [command for command in commands if {"halay._cluster.kubernetes.tunnel", str(site.home)} <= set(command)]


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")) as plane:
        yield plane


@pytest.fixture
def user(plane, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with Site(tmp_path) as site:
        user = User(plane, site)
        monkeypatch.setenv("KUBECONFIG", str(user.kubeconfig))
        monkeypatch.setenv("HALAY_HOME", str(site.home))
        yield user
    for plural in ("statefulsets", "pods"):
        plane.request("DELETE", path_of(plural, user.namespace), {"gracePeriodSeconds": 0})


@pytest.fixture
def kubelet(user):
    with Kubelet(user.plane, MACHINES, Pretence) as kubelet:
        yield kubelet


@pytest.fixture
def real_kubelet(user):
    with Sandboxes(user.plane) as runtime, Kubelet(user.plane, MACHINES, runtime) as kubelet:
        yield kubelet


def test_life_of_a_cluster(user, kubelet):
    user.plane.add_claim(user.namespace, "data")
    user.is_refused("gpus", "room for 3 such nodes: .* 7 GPUs, with 7 free", nodes=4, gpus=2)
    user.is_refused("mounts", "claim lost .* does not exist", mounts=["lost"])
    user.is_refused(None, "a-. did not start. The image images.test/typo cannot be pulled", image="images.test/typo")

    status = create(gpus=2, shm_size="2G", mounts=["data"], variables=["TOKEN=sesame"])
    assert (status.state, status.cluster.spec.namespace) == (State.RUNNING, user.namespace)
    pod = user.request("GET", "pods", "a-1")["spec"]
    assert (pod["hostname"], pod["containers"][0]["resources"]["limits"]) == ("a-1", {"nvidia.com/gpu": "2"})
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": str(2 << 30)}} in pod["volumes"]
    assert not re.search("sesame|PRIVATE KEY", json.dumps(user.plane.items("configmaps", user.namespace)))
    assert operations.log("a", "1") == "a-1 is running\n"

    for count in (3, 2):
        assert [node.state for node in operations.scale("a", count).nodes] == ["Running"] * count
        hostfile = user.request("GET", "configmaps", "halay-a-mpi")["data"]["hostfile"]
        assert hostfile == "".join(f"a-{number} slots=2\n" for number in range(count))
    with pytest.raises(BadRequestError, match="room for 3 such nodes: .* 7 GPUs, with 3 free"):
        operations.scale("a", 4)

    user.request("DELETE", "pods", "a-1")
    wait_until(lambda: (now := operations.show("a")).state is State.RUNNING and now.nodes != status.nodes, "a new pod")
    assert operations.stop("a").state is State.STOPPED
    assert not user.plane.items("pods", user.namespace)
    assert operations.start("a").state is State.RUNNING
    operations.delete("a")
    assert (user.objects(), store.names()) == ({"persistentvolumeclaims/data"}, [])


@pytest.mark.slow
def test_refusals(user, kubelet):
    user.plane.add_claim(user.namespace, "single", "ReadWriteOnce")
    user.plane.add_namespace(strict := f"{user.namespace}-strict", {"pod-security.kubernetes.io/enforce": "restricted"})
    user.add("configmaps", "halay-b-mpi")
    user.add("pods", "c-1", spec={"containers": [{"name": "theirs", "image": IMAGE}]})
    user.is_refused("name", "ConfigMap named halay-b-mpi that is not this cluster's", name="b")
    user.is_refused("name", "Pod named c-1 that is not this cluster's", name="c")
    user.is_refused("namespace", "no namespace nowhere", namespace="nowhere")
    user.is_refused("namespace", "violates PodSecurity.*level is baseline", namespace=strict)
    user.is_refused("context", "no context 'other'. It has rig", context="other")
    user.is_refused("mounts", "ReadWriteOnce, so 2 nodes cannot share it", gpus=1, mounts=["single"])
    user.is_refused("shm_size", "largest usable machine has 32 GiB", shm_size="33G")
    user.is_refused("gpus", "room for 0 such nodes", nodes=1, gpus=5)
    user.is_refused(None, "needs horovod, which the image images.test/bare:1 lacks", image=BARE_IMAGE)
    user.add("limitranges", "small", spec={"limits": [{"type": "Container", "default": {"memory": "512Mi"}}]})
    user.is_refused("shm_size", "limits a container to 512 MiB")


@pytest.mark.slow
def test_quotas(user, kubelet):
    user.add("resourcequotas", "share", spec={"hard": {"requests.nvidia.com/gpu": "3", "pods": "2"}})
    wait_until(lambda: user.request("GET", "resourcequotas", "share")["status"].get("used"), "the quota's controller")
    user.is_refused("gpus", "needs 4 more GPUs, and the quota share .* leaves 3", gpus=2)
    create(nodes=1)
    with pytest.raises(ClusterError, match="did not start. Kubernetes refuses its pod: exceeded quota"):
        operations.scale("a", 3)
    assert seen() == [("Running", "")]


@pytest.mark.slow
def test_the_documented_role_is_enough_under_the_baseline_level(user, kubelet):
    manual = (HERE.parents[1] / "docs/kubernetes.md").read_text()
    user.add("roles", "halay", rules=yaml.safe_load(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1])["rules"])
    subjects = [{"kind": "User", "name": "limited"}]
    user.add("rolebindings", "halay", roleRef={"kind": "Role", "name": "halay"}, subjects=subjects)
    level = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}}
    user.plane.request("PATCH", path_of("namespaces", None, user.namespace), level)
    user.plane.add_claim(user.namespace, "data")
    user.log_in("stranger")
    user.is_refused(None, "may not get statefulsets.apps, .* ask for the Role")
    user.log_in("limited")
    create(nodes=1, gpus=4, mounts=["data"])
    assert "a-0 is running" in operations.log("a")

    def give_up(news):  # This user cannot count GPUs, and learns of their lack from the scheduler.
        if re.search("a-1 is starting. It waits for a machine: .*Insufficient nvidia.com/gpu", news):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        operations.scale("a", 2, give_up)
    assert seen() == [("Running", "")]
    login = user.site.run("exec", "a", "--", "true")
    assert "cannot forward to the sshd of a-0: error forwarding port 22" in login.stderr
    user.log_in("stranger")
    tunnel = [sys.executable, "-m", "halay._cluster.kubernetes.tunnel", user.site.home, "a", "a-0"]
    said = subprocess.run(tunnel, capture_output=True, text=True, timeout=DEADLINE_SECONDS).stderr
    assert re.fullmatch(r'halay: Kubernetes says: .*"stranger" cannot get resource "pods/portforward".* Ask .*\n', said)
    user.log_in("limited")
    operations.delete("a")
    assert user.objects() == {"persistentvolumeclaims/data"}


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_create_leaves_nothing(user, number):
    with user.site.start("create", "a", "--provider=kubernetes", "--image", IMAGE) as command:
        wait_until(lambda: "pods/a-1" in user.objects(), "pods, which have no machine to run on")
        command.send_signal(number)
        command.wait(DEADLINE_SECONDS)
    if number == signal.SIGKILL:
        assert operations.list_clusters() == ([], [])
    assert (user.objects(), store.names()) == (set(), [])


@pytest.mark.slow
def test_a_lost_machine(user, kubelet, monkeypatch):
    create(gpus=3)
    machine = user.request("GET", "pods", "a-1")["spec"]["nodeName"]
    with kubelet.lock:  # What the controller of machines does, in five minutes.
        kubelet.lost.add(machine)
        conditions = [{"type": "Ready", "status": "False"}, {"type": "ContainersReady", "status": "True"}]
        user.request("PATCH", "pods", "a-1/status", {"status": {"conditions": conditions}})
    assert seen() == [("Running", ""), ("Dead", f"Its machine, {machine}, does not answer.")]
    user.plane.request("PATCH", path_of("nodes", None, machine), {"spec": {"unschedulable": True}})
    user.request("DELETE", "pods", "a-1", {"gracePeriodSeconds": 1})
    monkeypatch.setattr(states, "_OVERDUE_SECONDS", 0)
    wait_until(lambda: "It waits for a machine" in seen()[1][1], "a new pod")
    with Kubelet(user.plane, {"gpu3.test": 4}):
        wait_until(lambda: operations.show("a").state is State.RUNNING, "the replacement")
        operations.delete("a")


@pytest.mark.slow
def test_what_others_do_to_its_objects(user, kubelet):
    create()
    user.request("DELETE", "statefulsets", "a")
    wait_until(lambda: operations.show("a").state is State.STOPPED, "the pods to go")
    assert "Start the cluster to restore it" in seen()[0][1]
    assert operations.start("a").state is State.RUNNING
    user.request("DELETE", "configmaps", "halay-a-mpi")
    user.add("configmaps", "halay-a-mpi", data={"theirs": "yes"})
    with pytest.raises(ClusterError, match="ConfigMap named halay-a-mpi that is not this cluster's"):
        operations.scale("a", 3)
    operations.delete("a")
    assert user.objects() == {"configmaps/halay-a-mpi"}
    assert user.request("GET", "configmaps", "halay-a-mpi")["data"] == {"theirs": "yes"}


@pytest.mark.slow
def test_credentials_and_a_server_that_is_gone(user, kubelet, tmp_path):
    user.log_in(credentials={"token": "expired"})
    user.is_refused(None, "does not accept the credentials of the context rig.*Log in again")
    user.log_in(credentials={"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "false"}})
    user.is_refused(None, "does not accept the credentials of the context rig.*Log in again")

    # The plugin's first token is out of date.
    answer = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential"}
    for name, status in {"old": {"token": "expired"}, "new": user.plane.kubeconfig()["users"][0]["user"]}.items():
        (tmp_path / name).write_text(json.dumps(answer | {"status": status}))
    plugin = {"apiVersion": answer["apiVersion"], "command": "sh", "args": ["-c", "cat old; cp new old"]}
    user.log_in(credentials={"exec": plugin})
    create(nodes=1)

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        user.log_in(server=f"https://127.0.0.1:{closed.getsockname()[1]}")
        status = operations.show("a")
        assert status.state is State.UNKNOWN
        assert re.match(r"Cannot reach Kubernetes at https://127.0.0.1:\d+ \(.*refused\). Check", status.problem)
        with pytest.raises(ClusterError, match="Cannot reach.*--force"):
            operations.delete("a")
    user.log_in()
    operations.delete("a")
    assert not user.objects()


@pytest.mark.slow
def test_pods_that_really_run(user, real_kubelet):
    site, storage = user.site, user.plane.add_claim(user.namespace, "data")
    user.is_refused(None, "needs horovod, horovodrun, which the image images.test/bare:1 lacks", image=BARE_IMAGE)
    flags = ["--provider=kubernetes", "--image", IMAGE, "--framework=pytorch", "--shm-size=64M", "--env=WORD=$(a) 'b"]
    site.output("create", "a", *flags, "--mount=data", "--mount=data:/again:ro")
    script = 'hostname; pwd; echo "$WORD"; df --output=size -BM /dev/shm | tail -1; ssh a-0 hostname; test ! -w /again'
    assert site.shell("a", script, 1).split() == ["a-1", "/workspace", "$(a)", "'b", "64M", "a-0"]
    data = os.urandom(8 << 20).hex()
    assert site.output("exec", "a", "--", "cat", input=data.encode()) == data
    assert site.run("exec", "a", "--", "sh", "-c", "exit 7").returncode == 7
    shutil.copy(HERE / "torch_training.py", storage / "train.py")
    output = site.output("exec", "a", "--all", "--", "torchrun", "train.py")
    assert sorted(re.findall(r"(\S+) trained on 12 of 24 rows", output)) == ["a-0", "a-1"]

    jobs.start_job("a", "horovodrun -np 2 --hostfile /etc/mpi/hostfile hostname")
    job = wait_until(lambda: (job := jobs.show_job("a")).exit_code is not None and job, "the job")
    assert (job.state, sorted(re.findall(r"a-\d$", job.log, re.MULTILINE))) == ("Succeeded", ["a-0", "a-1"])
    with contextlib.closing(Labs("127.0.0.1", 29000)) as labs:
        lab = labs.open("a")
        with urllib.request.urlopen(f"http://127.0.0.1:{lab.port}/api/contents?token={lab.token}") as answer:
            assert [each["name"] for each in json.load(answer)["content"]] == ["train.py"]
    wait_until(lambda: not tunnels(site), "the tunnels to end")
    assert re.fullmatch(r"\S+ \S+ a-1 is running\nready\n", site.output("logs", "a", "--node=1"))
    site.output("delete", "a", "--yes")
    assert (user.objects(), (storage / "train.py").exists()) == ({"persistentvolumeclaims/data"}, True)


@pytest.mark.slow
def test_elastic_job_follows_the_pods(user, real_kubelet):
    def await_nodes(*numbers):
        read_until(job.stdout.fileno(), " ".join(["training on", *(f"a-{each}" for each in numbers), "now"]).encode())

    storage = user.plane.add_claim(user.namespace, "data")
    shutil.copy(HERE / "elastic_training.py", storage / "train.py")
    create(mounts=["data"])
    command = "horovodrun --min-np 1 --hostfile /etc/mpi/hostfile python train.py"
    with user.site.start("exec", "a", "--", *command.split()) as job:
        await_nodes(0, 1)
        operations.scale("a", 3)
        await_nodes(0, 1, 2)
        real_kubelet.life(user.namespace, "a-1").sandbox.kill()
        wait_until(lambda: seen()[1] == ("Dead", "It was killed."), "the death to show")
        await_nodes(0, 2)
        await_nodes(0, 1, 2)
        assert [node.replacements for node in operations.scale("a", 2).nodes] == [0, 1]
        await_nodes(0, 1)
        user.request("DELETE", "pods", "a-1")  # As when a machine is drained.
        await_nodes(0)
        await_nodes(0, 1)
        (storage / "enough").touch()
        output, errors = job.communicate(timeout=DEADLINE_SECONDS)
    assert job.returncode == 0, errors.decode()
    assert sorted(re.findall(r"a-(\d) has the right weights", output.decode())) == ["0", "1"]


@pytest.mark.slow
def test_deepspeed_for_a_user_with_a_certificate(user, real_kubelet, tmp_path, monkeypatch):
    require_programs("pdsh")
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=me/O=system:masters"]
    signed = ["-CA", user.plane.certificate, "-CAkey", user.plane.key, "-keyout", "key", "-out", "certificate"]
    subprocess.run([*make, *signed], cwd=tmp_path, check=True, capture_output=True)
    parts = {name: base64.b64encode((tmp_path / name).read_bytes()).decode() for name in ("key", "certificate")}
    user.log_in(credentials={f"client-{name}-data": data for name, data in parts.items()})
    storage = user.plane.add_claim(user.namespace, "data")
    shutil.copy(HERE / "torch_training.py", storage / "train.py")
    create(framework="deepspeed", mounts=["data"])

    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "of another shell"))
    with user.site.start("exec", "a", "--", "deepspeed", "train.py", "--deepspeed") as job:  # It finds /job/hostfile.
        output, errors = job.communicate(timeout=5 * DEADLINE_SECONDS)
    assert job.returncode == 0, errors.decode()
    assert sorted(re.findall(r"(\S+) trained on 12 of 24 rows", output.decode())) == ["a-0", "a-1"]
    assert not list(scratch.iterdir())  # The user's key is left nowhere.
