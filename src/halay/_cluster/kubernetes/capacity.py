"""Whether a cluster fits on the machines, into the quotas and onto its volume claims. It only decides."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from kubernetes.utils import parse_quantity

from halay._cluster.errors import BadRequestError
from halay._cluster.kubernetes.manifests import CONTAINER, GPU, common_labels
from halay._cluster.model import Mount, Spec
from halay._cluster.request import spell_size

Object = Mapping[str, Any]


def usable_machines(machines: Sequence[Object], pod_spec: Object) -> list[Object]:
    def is_tolerated(taint: Object) -> bool:
        # Kubernetes adds tolerations with a time limit for machines that are down. They get no new pod.
        return taint["effect"] == "PreferNoSchedule" or any(
            each.get("key", taint["key"]) == taint["key"]
            and each.get("effect", taint["effect"]) == taint["effect"]
            and (each.get("operator") == "Exists" or each.get("value") == taint.get("value"))
            and "tolerationSeconds" not in each
            for each in pod_spec.get("tolerations", ())
        )

    return [
        machine
        for machine in machines
        if not machine["spec"].get("unschedulable")
        and all(map(is_tolerated, machine["spec"].get("taints", ())))
        and pod_spec.get("nodeSelector", {}).items() <= machine["metadata"].get("labels", {}).items()
    ]


def check_gpus(spec: Spec, machines: Sequence[Object], pods: Sequence[Object]) -> None:
    """A node has all its GPUs on one machine."""
    placed = [pod for pod in pods if _is_live(pod) and pod["spec"].get("nodeName")]
    taken: Counter[str] = Counter()
    for pod in placed:
        taken[pod["spec"]["nodeName"]] += _gpus_of(pod)
    offered = {machine["metadata"]["name"]: _allocatable(machine, GPU) for machine in machines}
    free = [max(0, count - taken[name]) for name, count in offered.items()]
    room = sum(count // spec.gpus for count in free) + sum(_is_own(pod, spec) for pod in placed)
    if room < spec.nodes:
        fix = "Ask for fewer nodes or fewer GPUs."
        if not any(offered.values()):
            fix = f"Ask for none, or add machines that offer {GPU} and have no other taint."
        raise BadRequestError(
            "gpus",
            f"The cluster needs {_count(spec.gpus, 'GPU')} for each of {_count(spec.nodes, 'node')}, and Kubernetes "
            f"has room for {_count(room, 'such node')}: its usable machines have "
            f"{_count(sum(offered.values()), 'GPU')}, with {sum(free)} free. {fix}",
        )


def check_gpu_quotas(spec: Spec, quotas: Sequence[Object], pods: Sequence[Object]) -> None:
    needed = spec.nodes * spec.gpus - sum(_gpus_of(pod) for pod in pods if _is_own(pod, spec))
    for quota in quotas:
        hard, used = (quota.get("status", {}).get(part, {}).get(f"requests.{GPU}") for part in ("hard", "used"))
        if hard is None or quota["spec"].keys() & {"scopes", "scopeSelector"}:  # Those may not apply.
            continue
        if needed > (left := max(0, int(parse_quantity(hard) - parse_quantity(used or 0)))):
            raise BadRequestError(
                "gpus",
                f"The cluster needs {_count(needed, 'more GPU')}, and the quota {quota['metadata']['name']} of the "
                f"namespace {spec.namespace} leaves {left}. Ask for fewer, or have the quota raised.",
            )


def check_shared_memory(spec: Spec, machines: Sequence[Object], pod_spec: Object) -> None:
    """The kubelet would make /dev/shm smaller without a word."""
    container = next(each for each in pod_spec["containers"] if each["name"] == CONTAINER)
    bounds = {
        f"The namespace {spec.namespace} limits a container to": int(parse_quantity(_limit(container, "memory"))),
        "The largest usable machine has": max((_allocatable(machine, "memory") for machine in machines), default=0),
    }
    for what, size in bounds.items():
        if 0 < size < spec.shm_bytes:
            raise BadRequestError("shm_size", f"{what} {spell_size(size)} of memory. Ask for less than that.")


def check_claim(spec: Spec, mount: Mount, claim: Object | None, *, has_one_machine: bool) -> None:
    def refuse(fault: str, command_hint: str = "") -> BadRequestError:
        text = f"The volume claim {mount.source} in the namespace {spec.namespace} {fault}"
        return BadRequestError("mounts", text, command_hint=command_hint)

    if claim is None:
        raise refuse("does not exist. Create it, or correct the name.")
    if "deletionTimestamp" in claim["metadata"] or claim.get("status", {}).get("phase") == "Lost":
        raise refuse("is being deleted, or has lost its volume. Choose another.")
    if claim["spec"].get("volumeMode") == "Block":
        raise refuse("is a block device. Choose one with a file system.")
    modes = set(claim["spec"]["accessModes"])
    if modes == {"ReadOnlyMany"} and not mount.read_only:
        raise refuse("can only be read. Make the mount read-only.", f"Mount it as {mount.source}:{mount.target}:ro.")
    can_share = "ReadWriteMany" in modes or ("ReadOnlyMany" in modes and mount.read_only)
    if spec.nodes > 1 and not can_share and not ("ReadWriteOnce" in modes and has_one_machine):
        raise refuse(
            f"is {' and '.join(sorted(modes))}, so {spec.nodes} nodes cannot share it. "
            "Choose one that is ReadWriteMany, or have one node."
        )


def _is_live(pod: Object) -> bool:
    return "deletionTimestamp" not in pod["metadata"] and pod["status"].get("phase") not in ("Succeeded", "Failed")


def _is_own(pod: Object, spec: Spec) -> bool:
    labels: Object = pod["metadata"].get("labels", {})
    return common_labels(spec).items() <= labels.items() and pod["metadata"]["namespace"] == spec.namespace


def _gpus_of(pod: Object) -> int:
    return sum(int(parse_quantity(_limit(container, GPU))) for container in pod["spec"]["containers"])


def _limit(container: Object, resource: str) -> str:
    return str(container.get("resources", {}).get("limits", {}).get(resource, 0))


def _allocatable(machine: Object, resource: str) -> int:
    return int(parse_quantity(machine["status"].get("allocatable", {}).get(resource, 0)))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
