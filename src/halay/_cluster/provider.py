"""What a provider must do. All else is the same for each: a node is a host with an sshd and the kit's files."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from halay._cluster.errors import ClusterError
from halay._cluster.model import Cluster, Image, Node, Spec

PROVIDERS = ("local", "kubernetes")


class Provider(Protocol):
    """Its methods raise `ClusterError`, and may be called from several threads."""

    patience_seconds: float  # How long nodes may take to start or to stop.

    def built_in_images(self) -> list[Image]: ...

    def make_image(self, name: str, location: str, frameworks: Sequence[str]) -> Image:
        """Refuse a location that is no image. With no `frameworks` stated, find them, or take it to have all."""

    def check(self, spec: Spec, details: Mapping[str, Any]) -> Spec:
        """Refuse what cannot be had, and make nothing. Returns the spec with its defaults and paths filled in.

        It is called before a create, with no details, and before a cluster grows or starts again.
        """

    def allot(self, spec: Spec, details: Mapping[str, Any], others: Sequence[Cluster]) -> dict[str, Any]:
        """The cluster's new details. It runs under the store's lock, so it must be quick."""

    def describe(self, cluster: Cluster) -> str:
        """What `apply` would make, for a dry run. The cluster has no folder and no keys."""

    def apply(self, cluster: Cluster) -> None:
        """Begin to make the nodes match `cluster.wanted_nodes`, and keep them so. It may be repeated."""

    def nodes(self, cluster: Cluster) -> list[Node]:
        """All of the spec's, in order, and then any that are still stopping."""

    def logs(self, cluster: Cluster, nodes: Sequence[str]) -> dict[str, str]: ...

    def ssh_options(self, cluster: Cluster, node: str) -> dict[str, str]:
        """How this machine's client gets to the node's sshd, and as which User."""

    def remove(self, cluster: Cluster) -> None:
        """Returns when all that `apply` has made is gone. Mounted storage stays as it is."""


def get_provider(name: str) -> Provider:
    try:
        module = importlib.import_module(f"halay._cluster.{name}.provider")
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("halay"):
            raise
        raise ClusterError(
            f'The {name} provider needs {error.name}. Run `pip install ".[cluster]"` in Halay\'s checkout.'
        ) from None
    provider: Provider = module.PROVIDER
    return provider
