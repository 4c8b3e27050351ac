"""A cluster as `--json` and the HTTP API give it. These fields are public, and only ever gain new ones."""

import shlex
from dataclasses import dataclass

from halay._cluster import access, kit
from halay._cluster.frameworks import FRAMEWORKS
from halay._cluster.model import Mount, NodeState, State, Status


@dataclass(frozen=True)
class NodeSummary:
    name: str
    role: str
    state: NodeState
    address: str
    replacements: int
    note: str


@dataclass(frozen=True)
class Summary:
    name: str
    state: State
    problem: str
    created: str
    provider: str
    framework: str
    image: str
    size: int
    gpus: int
    slots: int
    shm_bytes: int
    mounts: list[Mount]
    nodes: list[NodeSummary]
    hostfile: str
    ssh_command: str
    example_command: str


def summarize(status: Status) -> Summary:
    spec = status.cluster.spec
    launcher = spec.node_names[0]
    return Summary(
        name=spec.name,
        state=status.state,
        problem=status.problem,
        created=status.cluster.created,
        provider=spec.provider,
        framework=spec.framework,
        image=spec.image.name,
        size=spec.nodes,
        gpus=spec.gpus,
        slots=spec.slots,
        shm_bytes=spec.shm_bytes,
        mounts=list(spec.mounts),
        nodes=[
            NodeSummary(role="launcher" if node.name == launcher else "worker", **vars(node)) for node in status.nodes
        ],
        hostfile=kit.hostfile(spec),
        ssh_command=shlex.join(access.ssh_command(spec, launcher)),
        example_command=FRAMEWORKS[spec.framework].example.format(ranks=spec.nodes * spec.slots),
    )
