"""From what Kubernetes says of a pod to the state of its node."""

import datetime
import re
from collections.abc import Mapping
from typing import Any

from halay._cluster.frameworks import ALL_NEEDS, explain_missing
from halay._cluster.kubernetes.manifests import CONTAINER
from halay._cluster.model import Node, NodeState, Spec

Pod = Mapping[str, Any]

_NO_IMAGE = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_NO_CONTAINER = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_OVERDUE_SECONDS = 30


def node_of(pod: Pod, spec: Spec, *, is_wanted: bool) -> Node:
    state, note = _judge(pod, spec) if is_wanted else (NodeState.STOPPING, "")
    address = pod["status"].get("podIP", "")
    return Node(pod["metadata"]["name"], state, address, _container(pod).get("restartCount", 0), note)


def is_overdue(pod: Pod, now: datetime.datetime) -> bool:
    """It was to be gone by now, and its machine has not confirmed that."""
    deadline = pod["metadata"].get("deletionTimestamp")
    if not deadline or pod["metadata"].get("deletionGracePeriodSeconds") == 0:
        return False
    return (now - datetime.datetime.fromisoformat(deadline)).total_seconds() > _OVERDUE_SECONDS


def sentence(text: str) -> str:
    text = " ".join(text.split())
    text = text if len(text) <= 500 else f"{text[:200]} ... {text[-295:]}"
    return text and f"{text.rstrip('.')}."


def _judge(pod: Pod, spec: Spec) -> tuple[NodeState, str]:
    status, container = pod["status"], _container(pod)
    conditions = {condition["type"]: condition for condition in status.get("conditions", ())}
    is_ready = conditions.get("Ready", {}).get("status") == "True"
    is_ending = "deletionTimestamp" in pod["metadata"]
    if (disruption := conditions.get("DisruptionTarget", {})).get("status") == "True":
        return NodeState.DEAD, sentence(f"Kubernetes has evicted it. {disruption.get('message', '')}")
    if is_ending:  # As when a cluster is started while it stops.
        return NodeState.STARTING, "Its earlier pod is ending."
    if status.get("phase") in ("Failed", "Succeeded"):
        return NodeState.DEAD, sentence(status.get("message") or "Its pod has ended")
    if is_ready:
        return NodeState.RUNNING, ""
    # The kubelet changes both. The control plane changes only the first, when it has lost the kubelet.
    if conditions.get("ContainersReady", {}).get("status") == "True" and not pod["spec"].get("readinessGates"):
        return NodeState.DEAD, f"Its machine, {pod['spec'].get('nodeName')}, does not answer."
    waiting = container.get("state", {}).get("waiting", {})
    said = sentence(waiting.get("message") or waiting.get("reason", ""))
    if waiting.get("reason") in _NO_IMAGE and "QPS exceeded" not in said:  # That is the kubelet's own brake.
        fix = "Check its name, and the imagePullSecrets of the namespace's default service account."
        return NodeState.DEAD, f"The image {spec.image.location} cannot be pulled: {said} {fix}"
    if end := container.get("state", {}).get("terminated") or container.get("lastState", {}).get("terminated"):
        return NodeState.DEAD, _cause_of_death(end, spec)
    if waiting.get("reason") in _NO_CONTAINER:
        return NodeState.DEAD, f"Its container cannot be made: {said}"
    if (placement := conditions.get("PodScheduled", {})).get("status") == "False":
        return NodeState.STARTING, sentence(f"It waits for a machine: {placement.get('message', '')}")
    return NodeState.STARTING, ""


def _cause_of_death(end: Mapping[str, Any], spec: Spec) -> str:
    said = end.get("message", "")
    if missing := [need for need in re.findall(r"^missing (\S+)$", said, re.MULTILINE) if need in ALL_NEEDS]:
        return explain_missing(spec.image.name, spec.framework, missing)
    if "python3" in said and "not found" in said:
        return f"The image {spec.image.name} has no python3 on its PATH. Install it there."
    if end.get("reason") == "OOMKilled":
        return "It ran out of memory. Files in /dev/shm count too."
    if end.get("exitCode") == 137:
        return "It was killed."
    last_line = said.strip().rpartition("\n")[2]
    return f"It ended with code {end.get('exitCode')}. {sentence(last_line)}".strip()


def _container(pod: Pod) -> Mapping[str, Any]:
    """A webhook may have added others."""
    return next((each for each in pod["status"].get("containerStatuses", ()) if each["name"] == CONTAINER), {})
