"""A cluster as plain data: what was asked for, what is stored, and what is seen of it."""

import enum
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# A cluster's name begins every hostname, and the name of each Kubernetes object.
NAME = re.compile(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?")


@dataclass(frozen=True)
class Mount:
    source: str  # A folder of this machine, or the name of a volume claim.
    target: str
    read_only: bool = False


@dataclass(frozen=True)
class Image:
    name: str
    provider: str
    location: str  # A Python environment, a root folder, or a container image's reference.
    frameworks: Sequence[str] = ()


@dataclass(frozen=True)
class Spec:
    """`gpus`, `slots` and `shm_bytes` are for each node. `nodes` includes the launcher."""

    name: str
    provider: str
    framework: str
    image: Image
    nodes: int
    gpus: int
    slots: int
    shm_bytes: int
    mounts: Sequence[Mount] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    # Only for Kubernetes. Empty for the kubeconfig's current ones.
    context: str = ""
    namespace: str = ""

    @property
    def node_names(self) -> list[str]:
        """The first is the launcher."""
        return [f"{self.name}-{number}" for number in range(self.nodes)]


class Phase(enum.StrEnum):
    """What the user last asked for."""

    CREATING = "creating"
    ON = "on"
    OFF = "off"
    DELETING = "deleting"


@dataclass(frozen=True)
class Cluster:
    spec: Spec
    id: str  # Tells it from an earlier one of the same name.
    created: str  # ISO 8601
    phase: Phase
    details: Mapping[str, Any]  # What its provider has chosen, as JSON.

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def wanted_nodes(self) -> list[str]:
        return self.spec.node_names if self.phase in (Phase.CREATING, Phase.ON) else []


class NodeState(enum.StrEnum):
    STARTING = "Starting"
    RUNNING = "Running"
    DEAD = "Dead"  # And about to be replaced.
    STOPPING = "Stopping"
    STOPPED = "Stopped"


@dataclass(frozen=True)
class Node:
    name: str
    state: NodeState
    address: str = ""
    replacements: int = 0
    note: str = ""  # Why it waits or has died, as a sentence.


class State(enum.StrEnum):
    CREATING = "Creating"
    RUNNING = "Running"
    CHANGING = "Changing"  # Nodes are starting or stopping.
    DEGRADED = "Degraded"  # A node is dead.
    STOPPED = "Stopped"
    DELETING = "Deleting"
    UNKNOWN = "Unknown"  # Its provider cannot be asked.


@dataclass(frozen=True)
class Status:
    cluster: Cluster
    nodes: Sequence[Node]
    problem: str = ""  # Why the nodes are not known.

    @property
    def state(self) -> State:
        if self.cluster.phase is Phase.CREATING:
            return State.CREATING
        if self.cluster.phase is Phase.DELETING:
            return State.DELETING
        if self.problem:
            return State.UNKNOWN
        states = {node.state for node in self.nodes}
        if NodeState.DEAD in states:
            return State.DEGRADED
        if states == {NodeState.STOPPED}:
            return State.STOPPED
        return State.RUNNING if states == {NodeState.RUNNING} else State.CHANGING
