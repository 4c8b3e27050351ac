"""Which Kubernetes a cluster lives in. It stays there, whatever a later shell's KUBECONFIG or current context is."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from halay._cluster.errors import BadRequestError, ClusterError
from halay._cluster.model import Spec


class Target(NamedTuple):
    files: tuple[str, ...]
    context: str
    namespace: str
    server: str
    authority: str  # A digest of its certificate authority, or empty. It is known by that if its address changes.

    def details(self) -> dict[str, Any]:
        return {"kubeconfig": list(self.files), "server": self.server, "authority": self.authority}


def find_target(spec: Spec, details: Mapping[str, Any]) -> Target:
    """It asks no server, and runs no credential plugin."""
    named = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    paths = [*details.get("kubeconfig", ()), *(os.path.abspath(os.path.expanduser(path)) for path in named if path)]
    configs = {path: config for path in paths if (config := _read(path))}
    if not configs:
        raise ClusterError(f"There is no kubeconfig at {' or '.join(dict.fromkeys(paths))}. Set KUBECONFIG to yours.")
    try:
        target = _choose(configs, spec)
    except (KeyError, TypeError, AttributeError) as error:
        raise ClusterError(f"The kubeconfig {', '.join(configs)} is incomplete ({error}). Repair it.") from None
    is_known = target.authority and target.authority == details.get("authority")
    if details and target.server != details["server"] and not is_known:
        raise ClusterError(
            f"{spec.name} was made at {details['server']}, but the context {target.context} in {', '.join(configs)} "
            f"now leads to another Kubernetes, at {target.server}. Point it back."
        )
    return target


def _choose(configs: Mapping[str, Any], spec: Spec) -> Target:
    """The first file to set something wins, as with kubectl. The client would take the last one's current context."""

    def merged(kind: str) -> dict[str, Any]:
        entries = [entry for config in configs.values() for entry in config.get(f"{kind}s") or ()]
        return {entry["name"]: entry[kind] for entry in reversed(entries)}

    name = spec.context or next(filter(None, (config.get("current-context") for config in configs.values())), "")
    contexts = merged("context")
    if name not in contexts:
        what = f"context {name[:80]!r}" if name else "current context"
        fix = f"It has {', '.join(sorted(contexts))}: name one, or add it." if contexts else "Add one."
        raise BadRequestError("context", f"The kubeconfig {', '.join(configs)} has no {what}. {fix}")
    cluster = merged("cluster")[contexts[name]["cluster"]]
    authority = cluster.get("certificate-authority-data", "")
    namespace = spec.namespace or str(contexts[name].get("namespace") or "default")
    digest = authority and hashlib.sha256(authority.encode()).hexdigest()
    return Target(tuple(configs), name, namespace, cluster["server"].rstrip("/"), digest)


def _read(path: str) -> Any:
    try:
        return yaml.safe_load(Path(path).read_bytes())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ClusterError(f"Cannot read the kubeconfig {path}: {error.strerror}. Set KUBECONFIG to yours.") from None
    except yaml.YAMLError as error:  # Its text would quote the file, which holds credentials.
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise ClusterError(f"The kubeconfig {path} is not YAML{where}. Repair it.") from None
