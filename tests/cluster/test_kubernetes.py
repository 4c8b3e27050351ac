"""What the Kubernetes provider decides without a server."""

import contextlib
import datetime
import json
import re

import pytest
import yaml

from halay._cluster import operations
from halay._cluster.errors import BadRequestError, ClusterError
from halay._cluster.kubernetes import capacity, manifests, states
from halay._cluster.kubernetes.kubeconfig import find_target
from halay._cluster.model import Image, Mount
from halay._cluster.request import Request, make_spec

IMAGE = "registry.example/team/halay:1"


def spec_of(**wishes):
    return make_spec(Request("a", **wishes), Image("mine", "kubernetes", IMAGE))


def dry_run(name="a", **wishes):
    return operations.dry_run(Request(name, **{"provider": "kubernetes", "image": IMAGE} | wishes))


def write_kubeconfig(path, context, server, authority=""):
    contexts = [{"name": context, "context": {"cluster": context, "namespace": f"of-{context}"}}]
    clusters = [{"name": context, "cluster": {"server": server, "certificate-authority-data": authority}}]
    path.write_text(json.dumps({"current-context": context, "contexts": contexts, "clusters": clusters}))


@pytest.fixture(autouse=True)
def kubeconfig(tmp_path, monkeypatch):
    monkeypatch.setenv("HALAY_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    return tmp_path / "config"


def test_dry_run_needs_no_kubeconfig_and_keeps_names_text(tmp_path):
    text = dry_run("y", namespace="1e5", mounts=["n:/a #b", "n:/c:ro"], variables=["A=x\n---\n'"])
    made = list(yaml.safe_load_all(text))
    assert [each["kind"] for each in made] == ["Service", "Secret", "ConfigMap", "ConfigMap", "StatefulSet"]
    assert all(line in text for line in ('name: "y"', 'namespace: "1e5"', 'claimName: "n"', 'mountPath: "/a #b"'))
    assert "export A='x\n---\n" in made[1]["stringData"]["login"]
    assert made[1]["stringData"]["host_key"] == "(made with the cluster)"
    claims = [each for each in made[-1]["spec"]["template"]["spec"]["volumes"] if "persistentVolumeClaim" in each]
    assert [each["persistentVolumeClaim"] for each in claims] == [{"claimName": "n", "readOnly": False}]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("image", "/opt/venv"),
        ("image", "./venv"),
        ("image", "a b:1"),
        ("image", "team/Halay"),
        ("image", ""),
        ("mounts", ["."]),
        ("mounts", ["/data"]),
        ("namespace", "a/b"),
    ],
)
def test_bad_spelling(field, value):
    with pytest.raises(BadRequestError) as refusal:
        dry_run(**{field: value})
    assert refusal.value.field == field


@pytest.mark.parametrize("image", ["halay:1", "team/a_b", "registry.example:5000/a/b-c:V1.2", f"a@sha256:{'0' * 64}"])
def test_image_references(image):
    assert f'image: "{image}"' in dry_run(image=image)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "no kubeconfig at .*config. Set KUBECONFIG"),
        ("users:\n- token: sesame: {", "not YAML at line 2. Repair it.$"),
        ("kind: Config", "has no current context"),
        ("{current-context: a, contexts: [{name: a, context: {cluster: b}}]}", "is incomplete"),
        ("just text", "is incomplete"),
    ],
)
def test_bad_kubeconfig(kubeconfig, text, message):
    if text:
        kubeconfig.write_text(text)
    with pytest.raises(ClusterError, match=message):
        find_target(spec_of(), {})


def test_a_cluster_stays_with_its_kubernetes(kubeconfig, tmp_path, monkeypatch):
    write_kubeconfig(kubeconfig, "one", "https://one.test", "AAAA")
    write_kubeconfig(other := tmp_path / "other", "two", "https://two.test")
    monkeypatch.setenv("KUBECONFIG", f"{kubeconfig}:{other}")
    target = find_target(spec_of(), {})
    assert (target.context, target.namespace) == ("one", "of-one")

    spec = spec_of(context="one")
    write_kubeconfig(other, "one", "https://two.test", "BBBB")
    monkeypatch.setenv("KUBECONFIG", str(other))
    assert find_target(spec, target.details()).server == "https://one.test"
    write_kubeconfig(kubeconfig, "one", "https://moved.test", "AAAA")
    assert find_target(spec, target.details()).server == "https://moved.test"
    kubeconfig.unlink()
    with pytest.raises(ClusterError, match="made at https://one.test, but .* another Kubernetes"):
        find_target(spec, target.details())


def container(**fields):
    return {"containerStatuses": [{"name": "sidecar", "restartCount": 9}, {"name": "node", **fields}]}


def waiting(reason, message=""):
    return container(state={"waiting": {"reason": reason, "message": message}})


def died(code, message="", reason="Error"):
    return container(lastState={"terminated": {"exitCode": code, "reason": reason, "message": message}})


@pytest.mark.parametrize(
    ("status", "state", "note"),
    [
        (waiting("ContainerCreating"), "Starting", "$"),
        (waiting("ErrImagePull", "pull QPS exceeded"), "Starting", "$"),
        (waiting("ImagePullBackOff"), "Dead", "The image .* cannot be pulled"),
        (waiting("CreateContainerError", "no room"), "Dead", "Its container cannot be made: no room.$"),
        (died(3, "missing program:sshd\n"), "Dead", ".*needs sshd, which the image mine lacks"),
        (died(128, 'exec: "python3": executable file not found in $PATH'), "Dead", ".*has no python3"),
        (died(137, reason="OOMKilled"), "Dead", "It ran out of memory"),
        (died(1, "missing nonsense\nsshd has ended\n"), "Dead", "It ended with code 1. sshd has ended.$"),
        (died(1) | {"conditions": [{"type": "Ready", "status": "True"}]}, "Running", "$"),
        ({"phase": "Failed", "message": "The node was low on memory. "}, "Dead", "The node was low on memory.$"),
        ({"conditions": [{"type": "DisruptionTarget", "status": "True"}]}, "Dead", "Kubernetes has evicted it.$"),
    ],
)
def test_state_of_a_pod(status, state, note):
    node = states.node_of({"metadata": {"name": "a-0"}, "spec": {}, "status": status}, spec_of(), is_wanted=True)
    assert (node.state, node.replacements) == (state, 0)
    assert re.match(note, node.note), node.note


def test_a_pod_has_time_to_end():
    pod = {"metadata": {"deletionTimestamp": "2030-01-01T00:00:00Z", "deletionGracePeriodSeconds": 35}}
    times = (datetime.datetime(2030, 1, 1, 0, 0, second, tzinfo=datetime.UTC) for second in (29, 31))
    assert [states.is_overdue(pod, now) for now in times] == [False, True]


def test_only_free_gpus_of_usable_machines_count():
    def machine(name, **spec):
        return {"metadata": {"name": name}, "spec": spec, "status": {"allocatable": {manifests.GPU: "4"}}}

    def pod(gpus, phase="Running"):
        spec = {"nodeName": "open", "containers": [{"resources": {"limits": {manifests.GPU: gpus}}}]}
        return {"metadata": {"namespace": "theirs"}, "spec": spec, "status": {"phase": phase}}

    spec = spec_of(nodes=1, gpus=2)
    machines = [
        machine("open", taints=[{"key": manifests.GPU, "value": "present", "effect": "NoSchedule"}]),
        machine("cordoned", unschedulable=True),
        machine("reserved", taints=[{"key": "team", "effect": "NoSchedule"}]),
    ]
    usable = capacity.usable_machines(machines, manifests.pod_spec(spec))
    capacity.check_gpus(spec, usable, [pod("2"), pod("2", "Succeeded")])
    with pytest.raises(BadRequestError, match="have 4 GPUs, with 1 free"):
        capacity.check_gpus(spec, usable, [pod("2"), pod("1")])


@pytest.mark.parametrize(
    ("mode", "nodes", "read_only", "has_one_machine", "refusal"),
    [
        ("ReadWriteOnce", 1, False, False, None),
        ("ReadWriteOnce", 2, False, True, None),
        ("ReadWriteOnce", 2, True, False, "cannot share it"),
        ("ReadWriteOncePod", 2, False, True, "cannot share it"),
        ("ReadOnlyMany", 2, True, False, None),
        ("ReadOnlyMany", 1, False, False, "Mount it as data:/data:ro"),
    ],
)
def test_access_modes(mode, nodes, read_only, has_one_machine, refusal):
    claim = {"metadata": {}, "spec": {"accessModes": [mode]}}
    with pytest.raises(BadRequestError, match=refusal) if refusal else contextlib.nullcontext():
        capacity.check_claim(
            spec_of(nodes=nodes), Mount("data", "/data", read_only), claim, has_one_machine=has_one_machine
        )
