"""What can be refused before anything is made."""

import re
from concurrent.futures import ThreadPoolExecutor

from halay._cluster import keys
from halay._cluster.errors import BadRequestError, ClusterError
from halay._cluster.kubernetes import capacity, manifests
from halay._cluster.kubernetes.api import Api, Object, RefusedError, tolerating
from halay._cluster.model import Cluster, Phase, Spec

PERMISSIONS = {
    "statefulsets.apps": ("get", "create", "patch", "delete"),
    "configmaps": ("get", "create", "patch", "delete"),
    "secrets": ("get", "create", "patch", "delete"),
    "services": ("get", "create", "delete"),
    "pods": ("list", "patch", "delete"),
    "pods/log": ("get",),
    "pods/portforward": ("get", "create"),  # Which of them a WebSocket needs depends on the server's version.
    "persistentvolumeclaims": ("get",),
    "events": ("list",),
}

_LABEL = r"[a-z0-9](?:[a-z0-9-]*[a-z0-9])?"
_PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?:[A-Za-z0-9.-]+(?::\d+)?/)?{_PART}(?:/{_PART})*(?::\w[\w.-]{{0,127}})?(?:@[a-z0-9]+:[0-9a-f]{{32,}})?",
    re.ASCII,
)


def check_reference(location: str) -> None:
    if len(location) > 500 or location.startswith(".") or not _REFERENCE.fullmatch(location):
        raise BadRequestError(
            "image", f"{location[:200]!r} is not a container image. Write one as in registry.example/team/halay:1."
        )


def check_spelling(spec: Spec) -> None:
    if spec.namespace and (len(spec.namespace) > 63 or not re.fullmatch(_LABEL, spec.namespace)):
        raise BadRequestError(
            "namespace", f"{spec.namespace[:80]!r} cannot be a namespace. Use lower-case letters, digits and hyphens."
        )
    for mount in spec.mounts:
        if len(mount.source) > 253 or not re.fullmatch(rf"{_LABEL}(?:\.{_LABEL})*", mount.source):
            raise BadRequestError(
                "mounts",
                f"{mount.source[:80]!r} cannot be a volume claim. On Kubernetes, a mount's source is the name of a "
                "PersistentVolumeClaim, as in data:/workspace.",
            )


def check_with_server(api: Api, spec: Spec, *, is_new: bool) -> None:
    """What the user may not see is left to Kubernetes, and shows in a node's note."""
    _check_permissions(api)
    neighbours = api.find("Pod")
    if is_new:
        _rehearse(api, spec)
    _check_pod_names(spec, neighbours, is_new=is_new)
    if spec.gpus:
        with tolerating(403):
            capacity.check_gpu_quotas(spec, api.find("ResourceQuota"), neighbours)
    pod_spec = _admitted_pod_spec(api, spec)
    machines = None
    with tolerating(403):
        machines = capacity.usable_machines(api.find_everywhere("Node"), pod_spec)
    if spec.gpus and machines is not None:
        pods = neighbours
        with tolerating(403):
            pods = api.find_everywhere("Pod", field_selector="status.phase!=Succeeded,status.phase!=Failed")
        capacity.check_gpus(spec, machines, pods)
    capacity.check_shared_memory(spec, machines or (), pod_spec)
    for mount in spec.mounts:
        claim = api.get("PersistentVolumeClaim", mount.source)
        capacity.check_claim(spec, mount, claim, has_one_machine=len(machines or ()) == 1)


def name_is_taken(spec: Spec, kind: str, name: str) -> BadRequestError:
    return BadRequestError(
        "name",
        f"The namespace {spec.namespace} has a {kind} named {name} that is not this cluster's. "
        "Choose another name or namespace, or remove it.",
    )


def _check_permissions(api: Api) -> None:
    """A create that may not delete could not take back what it has made."""
    needs = [(verb, resource) for resource, verbs in PERMISSIONS.items() for verb in verbs]
    first = api.may(*needs[0])  # Alone, so that a failed login is not tried by each thread.
    with ThreadPoolExecutor(8) as pool:
        answers = [first, *pool.map(lambda need: api.may(*need), needs[1:])]
    if lacking := [" ".join(need) for need, is_allowed in zip(needs, answers, strict=True) if not is_allowed]:
        more = f", and {len(lacking) - 4} more" * (len(lacking) > 4)
        raise ClusterError(
            f"In the namespace {api.target.namespace}, the context {api.target.context} may not "
            f"{', '.join(lacking[:4])}{more}. Choose another namespace, or ask for the Role in docs/kubernetes.md."
        )


def _rehearse(api: Api, spec: Spec) -> None:
    for manifest in manifests.build(Cluster(spec, "rehearsal", "", Phase.CREATING, {}), dict.fromkeys(keys.NAMES, "")):
        try:
            api.create(manifest, dry_run=True)
        except RefusedError as error:
            if error.status == 409:
                raise name_is_taken(spec, manifest["kind"], manifest["metadata"]["name"]) from None
            if error.status == 404:
                raise BadRequestError(
                    "namespace", f"There is no namespace {spec.namespace}. Create it, or choose another."
                ) from None
            raise _not_admitted(spec, manifest["kind"], error) from None


def _check_pod_names(spec: Spec, pods: list[Object], *, is_new: bool) -> None:
    names = set(spec.node_names)
    for metadata in (pod["metadata"] for pod in pods):
        is_own = not is_new and manifests.common_labels(spec).items() <= metadata.get("labels", {}).items()
        if metadata["name"] in names and not is_own:
            raise name_is_taken(spec, "Pod", metadata["name"])


def _admitted_pod_spec(api: Api, spec: Spec) -> Object:
    """With the namespace's defaults. A StatefulSet is accepted even if none of its pods will be."""
    metadata = {"generateName": f"{spec.name}-", "labels": manifests.common_labels(spec)}
    pod: Object = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": manifests.pod_spec(spec)}
    try:
        pod = api.create(pod, dry_run=True)
    except RefusedError as error:
        if not error.is_unauthorized:
            raise _not_admitted(spec, "Pod", error) from None
    return dict(pod["spec"])


def _not_admitted(spec: Spec, kind: str, error: RefusedError) -> ClusterError:
    if error.status >= 500:
        return error
    fix = "Choose another namespace, or ask its administrator."
    if "PodSecurity" in error.said:
        fix = "A node runs as root, so choose a namespace whose Pod Security level is baseline."
    return BadRequestError("namespace", f"The namespace {spec.namespace} refuses a {kind}: {error.said}. {fix}")
