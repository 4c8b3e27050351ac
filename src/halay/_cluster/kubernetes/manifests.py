"""The objects that a cluster is made of."""

from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import PurePosixPath
from typing import Any

import yaml

from halay._cluster import keys, kit
from halay._cluster.frameworks import FRAMEWORKS
from halay._cluster.model import Cluster, Spec
from halay._config import CLUSTER_DISCOVERY_SCRIPT, CLUSTER_HOSTFILE

ID_LABEL = "halay/cluster-id"
GPU = "nvidia.com/gpu"
CONTAINER = "node"
SSH_PORT = 22
_BEACON_PORT = 1022
_MASTER_PORT = 29500
_HOSTFILE = PurePosixPath(CLUSTER_HOSTFILE)


def names(spec: Spec) -> list[tuple[str, str]]:
    """The kind and name of each, in the order in which they are made. The StatefulSet gives its name to the pods."""
    own = f"halay-{spec.name}"
    maps = [("ConfigMap", f"{own}-kit"), ("ConfigMap", f"{own}-mpi")]
    return [("Service", own), ("Secret", own), *maps, ("StatefulSet", spec.name)]


def common_labels(spec: Spec) -> dict[str, str]:
    return {"app.kubernetes.io/managed-by": "halay", "app.kubernetes.io/instance": spec.name}


def build(cluster: Cluster, key_files: Mapping[str, str]) -> list[dict[str, Any]]:
    spec, selector = cluster.spec, {ID_LABEL: cluster.id}
    labels = common_labels(spec) | selector
    files = kit.node_files(spec, SSH_PORT, _MASTER_PORT) | {"ssh_config": kit.ssh_config(spec, SSH_PORT)}
    for script in ("start.py", "discover.py"):
        files[script] = resources.files("halay._cluster.kubernetes.pod").joinpath(script).read_text()
    login = files.pop("login")  # It holds the user's variables, which may be tokens.
    discovery = f"#!/bin/sh\nexec python3 -I -S {kit.FOLDER}/discover.py {_HOSTFILE} {_BEACON_PORT}\n"
    service = {
        "clusterIP": "None",
        "selector": selector,
        "publishNotReadyAddresses": True,  # A node is ready only once its name resolves.
        "ports": [{"name": "ssh", "port": SSH_PORT}],
    }
    stateful_set = {
        "replicas": len(cluster.wanted_nodes),
        "serviceName": names(spec)[0][1],
        "podManagementPolicy": "Parallel",
        "updateStrategy": {"type": "OnDelete"},
        "selector": {"matchLabels": selector},
        "template": {"metadata": {"labels": labels}, "spec": pod_spec(spec)},
    }
    contents: list[dict[str, Any]] = [
        {"spec": service},
        {"stringData": {**key_files, "login": login}},
        {"data": files},
        {"data": {_HOSTFILE.name: kit.hostfile(spec), PurePosixPath(CLUSTER_DISCOVERY_SCRIPT).name: discovery}},
        {"spec": stateful_set},
    ]
    place = {"namespace": spec.namespace} if spec.namespace else {}
    return [
        {
            "apiVersion": "apps/v1" if kind == "StatefulSet" else "v1",
            "kind": kind,
            "metadata": {"name": name, **place, "labels": labels},
            **content,
        }
        for (kind, name), content in zip(names(spec), contents, strict=True)
    ]


def pod_spec(spec: Spec) -> dict[str, Any]:
    volumes, mounts = _storage(spec)
    needs = ",".join(FRAMEWORKS[spec.framework].needs)
    beacon = {"tcpSocket": {"port": _BEACON_PORT}, "timeoutSeconds": 5}
    container: dict[str, Any] = {
        "name": CONTAINER,
        "image": spec.image.location,
        "command": ["python3", f"{kit.FOLDER}/start.py", kit.READY_FILE, str(_BEACON_PORT), needs, *kit.BOOT],
        "volumeMounts": mounts,
        "startupProbe": beacon | {"periodSeconds": 1, "failureThreshold": 300},
        "livenessProbe": beacon | {"periodSeconds": 10, "failureThreshold": 6},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        # sshd needs these two. containerd grants them anyway, and CRI-O does not.
        "securityContext": {"runAsUser": 0, "capabilities": {"add": ["SYS_CHROOT", "AUDIT_WRITE"]}},
    }
    pod = {
        "containers": [container],
        "volumes": volumes,
        "terminationGracePeriodSeconds": kit.DRAIN_SECONDS + 5,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
    }
    if spec.gpus:
        container["resources"] = {"limits": {GPU: str(spec.gpus)}}
        pod["tolerations"] = [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}]
    else:  # CUDA images set it to "all", which would show the GPUs of other pods.
        container["env"] = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
    return pod


def as_yaml(manifests: Sequence[Mapping[str, Any]]) -> str:
    return yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, explicit_start=True, width=1 << 20)


def _storage(spec: Spec) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The pod's volumes, and the container's mounts."""
    _, secret, kit_map, mpi_map, _ = (name for _, name in names(spec))
    sources = [{"configMap": {"name": kit_map}}, {"secret": {"name": secret, "items": _items("login")}}]
    volumes: list[dict[str, Any]] = [
        {"name": "kit", "projected": {"sources": sources, "defaultMode": 0o555}},
        {"name": "keys", "secret": {"secretName": secret, "items": _items(*keys.NAMES), "defaultMode": 0o400}},
        {"name": "mpi", "configMap": {"name": mpi_map, "defaultMode": 0o555}},
        {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": str(spec.shm_bytes)}},
    ]
    # The hostfile comes with its whole folder, since a file that is mounted by itself never changes.
    hostfiles = filter(None, [CLUSTER_HOSTFILE, FRAMEWORKS[spec.framework].other_hostfile])
    mounts: list[dict[str, Any]] = [
        {"name": "kit", "mountPath": kit.FOLDER},
        {"name": "kit", "mountPath": "/etc/ssh/ssh_config", "subPath": "ssh_config"},
        {"name": "keys", "mountPath": kit.KEYS},
        *({"name": "mpi", "mountPath": str(PurePosixPath(path).parent)} for path in hostfiles),
        {"name": "shm", "mountPath": "/dev/shm"},
    ]
    # A pod with two volumes of one claim may never start.
    for number, claim in enumerate(dict.fromkeys(mount.source for mount in spec.mounts)):
        name, uses = f"claim-{number}", [mount for mount in spec.mounts if mount.source == claim]
        is_read_only = all(use.read_only for use in uses)
        volumes.append({"name": name, "persistentVolumeClaim": {"claimName": claim, "readOnly": is_read_only}})
        mounts += [{"name": name, "mountPath": use.target, "readOnly": use.read_only} for use in uses]
    return volumes, mounts


def _items(*files: str) -> list[dict[str, str]]:
    return [{"key": name, "path": name} for name in files]


class _Dumper(yaml.SafeDumper):
    """It quotes every value that is text: kubectl reads `y` as true and `1e5` as a number, which PyYAML leaves bare."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_mapping(self, tag: str, mapping: Any, flow_style: bool | None = None) -> yaml.MappingNode:
        node = super().represent_mapping(tag, mapping, flow_style)
        for key, _ in node.value:
            key.style = None
        return node

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
