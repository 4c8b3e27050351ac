"""A cluster's SSH keys. One pair logs in, from this machine and between nodes, and one identifies the nodes."""

import subprocess
from pathlib import Path

from halay._cluster import store
from halay._cluster.errors import ClusterError
from halay._cluster.model import Spec

LOGIN_KEY = "id_ed25519"
HOST_KEY = "host_key"
KNOWN_HOSTS = "known_hosts"
NAMES = (LOGIN_KEY, f"{LOGIN_KEY}.pub", HOST_KEY, KNOWN_HOSTS)
# Every node answers to this name in known_hosts, whatever its address.
HOST_ALIAS = "halay-node"


def folder(spec: Spec) -> Path:
    return store.folder(spec.name) / "keys"


def generate(spec: Spec) -> None:
    folder(spec).mkdir(mode=0o700, exist_ok=True)
    for name in (LOGIN_KEY, HOST_KEY):
        path = folder(spec) / name
        command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", f"halay-{spec.name}", "-f", str(path)]
        made = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if made.returncode:
            raise ClusterError(f"ssh-keygen has failed: {(made.stderr or made.stdout).strip()}")
    public = (folder(spec) / f"{HOST_KEY}.pub").read_text()
    (folder(spec) / KNOWN_HOSTS).write_text(f"{HOST_ALIAS} {public}")


def read(spec: Spec) -> dict[str, str]:
    """By file name: all that a node needs."""
    return {name: (folder(spec) / name).read_text() for name in NAMES}
