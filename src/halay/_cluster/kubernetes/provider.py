"""The Kubernetes provider. It touches only objects that bear the cluster's id."""

import contextlib
import dataclasses
import os
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from halay._cluster import files, keys
from halay._cluster.errors import ClusterError
from halay._cluster.frameworks import FRAMEWORKS
from halay._cluster.kubernetes import checks, manifests, states
from halay._cluster.kubernetes.api import Api, Object, RefusedError, tolerating
from halay._cluster.kubernetes.kubeconfig import find_target
from halay._cluster.model import Cluster, Image, Node, NodeState, Phase, Spec

_NUDGE = "halay/hostfile-change"
_LOG_LINES = 5000
_MOST_EXPLAINED = 4  # Each costs a request, and waiting nodes mostly share their reason.
_REMOVE_SECONDS = 180.0


class KubernetesProvider:
    patience_seconds = 1200.0  # An image with CUDA has many gigabytes.

    def built_in_images(self) -> list[Image]:
        return []

    def make_image(self, name: str, location: str, frameworks: Sequence[str]) -> Image:
        checks.check_reference(location)
        return Image(name, "kubernetes", location, list(frameworks or FRAMEWORKS))

    def check(self, spec: Spec, details: Mapping[str, Any]) -> Spec:
        checks.check_spelling(spec)
        target = find_target(spec, details)
        spec = dataclasses.replace(spec, context=target.context, namespace=target.namespace)
        checks.check_with_server(Api(target), spec, is_new=not details)
        return spec

    def allot(self, spec: Spec, details: Mapping[str, Any], others: Sequence[Cluster]) -> dict[str, Any]:
        if details or not spec.context:  # Only a dry run has no context by now, and it needs no kubeconfig.
            return dict(details)
        return find_target(spec, details).details()

    def describe(self, cluster: Cluster) -> str:
        spec = cluster.spec
        checks.check_spelling(spec)
        with contextlib.suppress(ClusterError):
            spec = dataclasses.replace(spec, namespace=find_target(spec, {}).namespace)
        stand_ins = dict.fromkeys(keys.NAMES, "(made with the cluster)")
        return manifests.as_yaml(manifests.build(dataclasses.replace(cluster, spec=spec), stand_ins))

    def apply(self, cluster: Cluster) -> None:
        api = _api(cluster)
        for manifest in manifests.build(cluster, keys.read(cluster.spec)):
            kind, name = manifest["kind"], manifest["metadata"]["name"]
            if (found := api.get(kind, name)) is None:
                api.create(manifest)
            elif not _is_own(found, cluster):
                raise checks.name_is_taken(cluster.spec, kind, name)
            elif "deletionTimestamp" in found["metadata"]:
                raise ClusterError(f"The {kind} {name} is being deleted. Try again when it is gone.")
            elif kind == "StatefulSet":
                api.patch(kind, found, {"spec": {"replicas": manifest["spec"]["replicas"]}})
            elif kind != "Service":
                api.patch(kind, found, {part: manifest[part] for part in ("data", "stringData") if part in manifest})
        if cluster.phase is Phase.ON:
            _refresh_volumes(api, cluster)

    def nodes(self, cluster: Cluster) -> list[Node]:
        api, spec = _api(cluster), cluster.spec
        # In this order: a pod that the controller had made when it wrote the set's status must be seen.
        stateful_set = _own(api, cluster, "StatefulSet", spec.name)
        pods = {pod["metadata"]["name"]: pod for pod in _pods(api, cluster)}
        _release_overdue(api, list(pods.values()))
        wanted = set(cluster.wanted_nodes)
        kept = set(spec.node_names[: stateful_set["spec"]["replicas"]] if stateful_set else ())
        nodes, explained = [], 0
        for name in dict.fromkeys([*spec.node_names, *sorted(pods, key=lambda name: (len(name), name))]):
            if name in pods:
                node = states.node_of(pods[name], spec, is_wanted=name in wanted and name in kept)
            elif name in wanted and name in kept:
                node = Node(name, NodeState.STARTING)
            else:
                note = "Its StatefulSet is missing or too small. Start the cluster to restore it."
                node = Node(name, NodeState.STOPPED, note=note * (name in wanted and cluster.phase is Phase.ON))
            if stateful_set and node.state is NodeState.STARTING and not node.note and explained < _MOST_EXPLAINED:
                node, explained = _explain_wait(api, node, pods.get(name), stateful_set), explained + 1
            nodes.append(node)
        return nodes

    def logs(self, cluster: Cluster, nodes: Sequence[str]) -> dict[str, str]:
        api = _api(cluster)
        pods = {pod["metadata"]["name"] for pod in _pods(api, cluster)}
        return {node: _log_of(api, node) if node in pods else "" for node in nodes}

    def ssh_options(self, cluster: Cluster, node: str) -> dict[str, str]:
        tunnel = [sys.executable, "-P", "-m", "halay._cluster.kubernetes.tunnel", str(files.home()), cluster.name, node]
        return {"User": "root", "ProxyCommand": shlex.join(tunnel).replace("%", "%%")}

    def remove(self, cluster: Cluster) -> None:
        api, deadline = _api(cluster), time.monotonic() + _REMOVE_SECONDS
        for kind, name in reversed(manifests.names(cluster.spec)):  # Pods need the rest while they drain.
            while left := _delete_step(api, cluster, kind, name):
                if time.monotonic() > deadline:
                    raise ClusterError(
                        f"The {left} in the namespace {api.target.namespace} is still there after "
                        f"{_REMOVE_SECONDS:g} s. Look at its finalizers, and delete again."
                    )
                time.sleep(0.25 if kind == "StatefulSet" else 0.02)


PROVIDER = KubernetesProvider()


def _api(cluster: Cluster) -> Api:
    return Api(find_target(cluster.spec, cluster.details))


def _is_own(found: Object, cluster: Cluster) -> bool:
    return bool(found["metadata"].get("labels", {}).get(manifests.ID_LABEL) == cluster.id)


def _own(api: Api, cluster: Cluster, kind: str, name: str) -> Object | None:
    found = api.get(kind, name)
    return found if found and _is_own(found, cluster) else None


def _pods(api: Api, cluster: Cluster) -> list[Object]:
    return api.find("Pod", label_selector=f"{manifests.ID_LABEL}={cluster.id}")


def _log_of(api: Api, pod: str) -> str:
    parts = []
    for is_previous in (True, False):
        with tolerating(400, 404):  # There has been no such run of the container.
            parts.append(api.log(pod, container=manifests.CONTAINER, previous=is_previous, tail_lines=_LOG_LINES))
    return "".join(dict.fromkeys(parts))  # Between two runs, both are the last one's.


def _refresh_volumes(api: Api, cluster: Cluster) -> None:
    """A kubelet brings a changed ConfigMap to a pod within a minute or two, or at once when the pod changes."""

    def nudge(pod: Object) -> None:
        with tolerating(404, 409, 422):  # It has gone, and its successor starts with the new hostfile.
            api.patch("Pod", pod, {"metadata": {"annotations": {_NUDGE: os.urandom(4).hex()}}})

    wanted = set(cluster.wanted_nodes)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(nudge, [pod for pod in _pods(api, cluster) if pod["metadata"]["name"] in wanted]))


def _release_overdue(api: Api, pods: Sequence[Object]) -> None:
    """A StatefulSet would wait for ever for a lost machine to confirm that its pod has ended."""
    for pod in pods:
        if states.is_overdue(pod, api.now):
            with contextlib.suppress(RefusedError):
                api.delete("Pod", pod, gracePeriodSeconds=0)


def _explain_wait(api: Api, node: Node, pod: Object | None, stateful_set: Object) -> Node:
    """Only events tell of an image that is being pulled, a volume that does not mount, or a pod that was refused."""
    if pod is None and stateful_set["status"].get("observedGeneration") != stateful_set["metadata"]["generation"]:
        return node  # Any refusal is of an earlier attempt.
    events = []
    with tolerating(403):
        events = api.find("Event", field_selector=f"involvedObject.uid={(pod or stateful_set)['metadata']['uid']}")
    if pod is None:
        events = [event for event in events if f"Pod {node.name} " in event.get("message", "")]
    if not events:
        return node
    newest = max(reversed(events), key=lambda each: each.get("lastTimestamp") or each["metadata"]["creationTimestamp"])
    said = states.sentence(newest.get("message", ""))
    if pod is None and "is forbidden: " in said:
        note = f"Kubernetes refuses its pod: {said.partition('is forbidden: ')[2]} Ask the namespace's administrator."
        return dataclasses.replace(node, state=NodeState.DEAD, note=note)
    is_routine = newest["reason"] not in ("Pulling", "TriggeredScaleUp") and newest["type"] == "Normal"
    return node if is_routine or newest["reason"] == "Unhealthy" else dataclasses.replace(node, note=said)


def _delete_step(api: Api, cluster: Cluster, kind: str, name: str) -> str:
    """Says what is left."""
    found = _own(api, cluster, kind, name)
    if found and "deletionTimestamp" not in found["metadata"]:
        api.delete(kind, found, propagationPolicy="Background")
    pods = _pods(api, cluster) if kind == "StatefulSet" else []
    _release_overdue(api, pods)
    for pod in pods if found is None else ():  # The garbage collector misses those that were orphaned.
        if "deletionTimestamp" not in pod["metadata"]:
            api.delete("Pod", pod)
    return f"Pod {pods[0]['metadata']['name']}" if pods else f"{kind} {name}" if found else ""
