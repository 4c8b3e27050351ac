"""Seats for the tasks of a Slurm step. Slurm offers them no channel, so they meet at a port on the step's first node.

They prove themselves with HALAY_SECRET, or else with a secret in the user's home folder, which all nodes see.
"""

import contextlib
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from halay._config import Settings
from halay._control.messages import new_secret
from halay._control.seating import Card, Seat
from halay._launch.node_list import expand_node_list
from halay._runtime.meeting import port

_HINT = ". All tasks must see one home folder, or have the same HALAY_SECRET"


def read_secret(path: Path) -> str:
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as new, contextlib.suppress(FileExistsError):
                new.write(new_secret())
                new.flush()
                os.fsync(new.fileno())
                os.link(new.name, path)  # Of tasks that race, one wins, on NFS too.
        if secret := path.read_text().strip():
            return secret
        problem = "it is empty"
    except OSError as error:
        problem = str(error.strerror)
    raise OSError(
        f"Under srun, the tasks share a secret in {path}, but it cannot be used: {problem}. "
        "Set one before srun: export HALAY_SECRET=$(od -An -N16 -tx1 /dev/urandom)"
    )


def take_seat(settings: Settings, among: Sequence[int], card: Card, name: str) -> Seat:
    variables = settings.launcher_variables
    nodes = expand_node_list(variables.get("SLURM_STEP_NODELIST", ""))
    if among:  # Slurm doesn't tell one task where another runs.
        is_chair, first = settings.placement.rank == among[0], f"rank {among[0]}"
    else:
        is_chair = variables.get("SLURM_NODEID") == variables.get("SLURM_LOCALID") == "0"
        first, nodes = f"the first task (on {nodes[0]})", nodes[:1]
    if is_chair:
        return port.chair(settings, among, card, name, _HINT)
    return port.attend(settings, among, card, name, first, [*map(_address_of, nodes)], _HINT)


def _address_of(node: str) -> str:
    """A node's name in Slurm need not be one that resolves."""
    if port.resolves(node):
        return node
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True, timeout=30)
        if match := re.search(r"NodeAddr=(\S+)", shown.stdout):
            return match[1]
    raise OSError(f"The name of the node {node} does not resolve, and scontrol gives no address for it.")
