"""Where a local cluster keeps its files, and what it has been given of the machine."""

from pathlib import Path
from typing import NamedTuple

from halay._cluster import store
from halay._cluster.model import Cluster

# Its addresses are those of one /24.
MOST_NODES = 250


class Allotment(NamedTuple):
    """A local cluster's details."""

    network: str  # The first three numbers of its addresses.
    ssh_port: int
    master_port: int
    gpus: list[str]  # Device files. Each node takes the next few.

    @classmethod
    def of(cls, cluster: Cluster) -> "Allotment":
        return cls(**cluster.details)

    def address(self, node: str) -> str:
        return f"{self.network}.{number_of(node) + 1}"


class Places:
    def __init__(self, name: str) -> None:
        self.folder = store.folder(name)
        self.home = self.folder / "home"
        self.kit = self.folder / "kit"
        self.etc = self.folder / "etc"
        self.mpi = self.folder / "mpi"
        self.logs = self.folder / "logs"
        self.keeper_lock = self.folder / "keeper.lock"
        self.keeper_log = self.logs / "keeper.log"
        self.nodes = self.folder / "nodes.json"  # The keeper's report, which means nothing once it has ended.

    def log(self, node: str) -> Path:
        return self.logs / f"{node}.log"


def number_of(node: str) -> int:
    return int(node.rpartition("-")[2])
