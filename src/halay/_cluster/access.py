"""Getting into a node from this machine. It is SSH for every provider."""

import json
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from halay._cluster import files, keys, kit, store
from halay._cluster.errors import BadRequestError, ClusterError, WrongStateError
from halay._cluster.model import Cluster, NodeState, Spec, Status
from halay._cluster.provider import get_provider

_CALL_SECONDS = 120


def require_client() -> None:
    for program in ("ssh", "ssh-keygen"):
        if shutil.which(program) is None:
            raise ClusterError(
                f"{program} is not installed. Install OpenSSH's client, which Debian calls openssh-client."
            )


def write_config(cluster: Cluster) -> None:
    provider = get_provider(cluster.spec.provider)
    common = kit.CLIENT_OPTIONS | {
        "IdentityFile": _config_word(keys.folder(cluster.spec) / keys.LOGIN_KEY),
        "UserKnownHostsFile": _config_word(keys.folder(cluster.spec) / keys.KNOWN_HOSTS),
    }
    lines = []
    for node in cluster.spec.node_names:
        options = provider.ssh_options(cluster, node) | common
        lines += [f"Host {node}", *(f"    {name} {value}" for name, value in options.items())]
    files.replace(_config_path(cluster.spec), "\n".join(lines) + "\n")


def ssh_command(spec: Spec, node: str, options: Sequence[str] = ()) -> list[str]:
    return ["ssh", "-F", str(_config_path(spec)), *options, node]


def choose_node(spec: Spec, wish: str = "") -> str:
    """By its name or its number. The launcher by default."""
    for number, name in enumerate(spec.node_names):
        if wish in ("", name, str(number)):
            return name
    raise BadRequestError("node", f"{spec.name} has no node {wish[:80]!r}. Give a number from 0 to {spec.nodes - 1}.")


def running_node(status: Status, wish: str = "") -> str:
    if status.problem:
        raise ClusterError(status.problem)
    name = choose_node(status.cluster.spec, wish)
    state = next(node.state for node in status.nodes if node.name == name)
    if state is NodeState.STOPPED:
        cluster = status.cluster.name
        raise WrongStateError(
            f"{cluster} is stopped. Start it first.", command_hint=f"Run `halay cluster start {cluster}`."
        )
    if state is not NodeState.RUNNING:
        raise WrongStateError(f"{name} is {state.lower()}. Try again when it runs.")
    return name


def exec_command(status: Status, command: Sequence[str], node: str, options: Sequence[str]) -> list[str]:
    """The words reach the node as they are, and the command ends when the client does."""
    login = ssh_command(status.cluster.spec, running_node(status, node), options)
    return [*login, "exec " + shlex.join(["python3", f"{kit.FOLDER}/tether.py", *command])]


def call(status: Status, script: str, *arguments: str, given: str = "") -> Any:
    """Run one of the kit's scripts on the launcher node. Its last line is its answer, as JSON."""
    node = running_node(status)
    require_client()
    remote = shlex.join(["python3", f"{kit.FOLDER}/{script}", *arguments])
    command = [*ssh_command(status.cluster.spec, node, ["-T", "-o", "BatchMode=yes"]), f"exec {remote}"]
    try:
        done = subprocess.run(command, input=given.encode(), capture_output=True, timeout=_CALL_SECONDS)
    except subprocess.TimeoutExpired:
        raise ClusterError(f"{node} has not answered within {_CALL_SECONDS} s. See its log.") from None
    if done.returncode:
        raise ClusterError(f"{node}: {done.stderr.decode(errors='replace').strip()[-2000:] or 'the login has failed.'}")
    try:
        answer = json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        raise ClusterError(
            f"{node} has not run the command that it was sent. Check that no start-up file of its shell, such as "
            "~/.bashrc, exits or starts another shell."
        ) from None
    if "refusal" in answer:
        raise WrongStateError(answer["refusal"])
    return answer


def _config_path(spec: Spec) -> Path:
    return store.folder(spec.name) / "ssh_config"


def _config_word(path: Path) -> str:
    return '"' + str(path).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
