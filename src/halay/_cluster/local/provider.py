"""The local provider."""

import contextlib
import dataclasses
import importlib.util
import json
import os
import random
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from halay._cluster import files, kit
from halay._cluster.errors import BadRequestError, ClusterError
from halay._cluster.frameworks import ALL_NEEDS, FRAMEWORKS, explain_missing, supported_despite
from halay._cluster.local import etc, sandbox
from halay._cluster.local.layout import MOST_NODES, Allotment, Places
from halay._cluster.model import Cluster, Image, Mount, Node, NodeState, Spec
from halay._launch.visible_devices import attached_gpus

# Below those that the kernel hands out by itself, and apart from PyTorch's 29500 and from those of plain `srun`.
_PORTS = range(30000, 32768)
_LOG_BYTES = 1 << 20
_USER_NAMESPACES = (
    "Local clusters need bubblewrap 0.7 or later, and user namespaces: see the sysctls user.max_user_namespaces and "
    "kernel.apparmor_restrict_unprivileged_userns. Most containers allow none."
)


class LocalProvider:
    patience_seconds = 120.0

    def built_in_images(self) -> list[Image]:
        modules = [need for need in ALL_NEEDS if need.startswith("module:")]
        missing = [need for need in modules if importlib.util.find_spec(need.removeprefix("module:")) is None]
        return [Image("current", "local", sys.prefix, supported_despite(missing))]

    def make_image(self, name: str, location: str, frameworks: Sequence[str]) -> Image:
        location = os.path.abspath(os.path.expanduser(location))
        missing = _missing_from(location, ALL_NEEDS)
        found = supported_despite(missing)
        for framework in set(frameworks).difference(found):
            lacking = [need for need in FRAMEWORKS[framework].needs if need in missing]
            raise BadRequestError("image", explain_missing(name, framework, lacking))
        return Image(name, "local", location, list(frameworks or found))

    def check(self, spec: Spec, details: Mapping[str, Any]) -> Spec:
        if spec.nodes > MOST_NODES:
            raise BadRequestError("nodes", f"A local cluster has at most {MOST_NODES} nodes, not {spec.nodes}.")
        for field in ("context", "namespace"):
            if getattr(spec, field):
                raise BadRequestError(field, f"Only a Kubernetes cluster has a {field}. Leave it out.")
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if spec.shm_bytes > memory:
            raise BadRequestError("shm_size", f"This machine has {memory >> 20} MiB of memory. Ask for less than that.")
        mounts = [_checked_mount(mount, spec.image.location) for mount in spec.mounts]
        if missing := _missing_from(spec.image.location, FRAMEWORKS[spec.framework].needs):
            raise BadRequestError("image", explain_missing(spec.image.name, spec.framework, missing))
        return dataclasses.replace(spec, mounts=mounts)

    def allot(self, spec: Spec, details: Mapping[str, Any], others: Sequence[Cluster]) -> dict[str, Any]:
        taken = {other.name: Allotment.of(other) for other in others if other.spec.provider == "local"}
        own = Allotment(**details) if details else Allotment(_free_network(taken.values()), 0, 0, [])
        if not files.is_locked(Places(spec.name).keeper_lock):  # Meanwhile another program may have taken a port.
            ports = {port for each in taken.values() for port in (each.ssh_port, each.master_port)}
            ssh_port = _free_port(own.ssh_port, ports)
            own = own._replace(ssh_port=ssh_port, master_port=_free_port(own.master_port, ports | {ssh_port}))
        return own._replace(gpus=_choose_gpus(spec, own.gpus, taken))._asdict()

    def describe(self, cluster: Cluster) -> str:
        cluster = dataclasses.replace(cluster, spec=self.check(cluster.spec, {}))
        commands = (
            sandbox.node_command(cluster, node) + sandbox.boot_command(cluster, node) for node in cluster.wanted_nodes
        )
        return "".join(f"{shlex.join(command)}\n" for command in commands)

    def apply(self, cluster: Cluster) -> None:
        places = Places(cluster.name)
        if not cluster.wanted_nodes:
            return  # The keeper reads the record.
        etc.write_node_files(cluster)
        if files.is_locked(places.keeper_lock):
            return
        places.nodes.unlink(missing_ok=True)
        with files.locked(places.keeper_lock) as lock, open(places.keeper_log, "wb") as log:
            subprocess.run(
                [sys.executable, "-P", "-m", "halay._cluster.local.keeper", cluster.name, str(lock)],
                env=os.environ | {"HALAY_HOME": str(files.home())},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock],
                start_new_session=True,
            )

    def nodes(self, cluster: Cluster) -> list[Node]:
        places, reported = Places(cluster.name), {}
        if not files.is_locked(places.keeper_lock):
            note = _tail(places.keeper_log).strip().rpartition("\n")[2]  # It speaks only when it fails.
            return [Node(name, NodeState.STOPPED, note=note) for name in cluster.spec.node_names]
        with contextlib.suppress(FileNotFoundError):
            for fields in json.loads(places.nodes.read_bytes()):
                reported[fields["name"]] = Node(**fields | {"state": NodeState(fields["state"])})
        if not cluster.wanted_nodes:  # Until the keeper has ended, or a start would take it for a working one.
            return [Node(name, NodeState.STOPPING) for name in dict.fromkeys([*cluster.spec.node_names, *reported])]
        wanted = [reported.pop(name, Node(name, NodeState.STARTING)) for name in cluster.wanted_nodes]
        return wanted + [dataclasses.replace(node, state=NodeState.STOPPING) for node in reported.values()]

    def logs(self, cluster: Cluster, nodes: Sequence[str]) -> dict[str, str]:
        places = Places(cluster.name)
        keepers = _tail(places.keeper_log)
        return {node: _tail(places.log(node)) + keepers for node in nodes}

    def ssh_options(self, cluster: Cluster, node: str) -> dict[str, str]:
        allotment = Allotment.of(cluster)
        return {"HostName": allotment.address(node), "Port": str(allotment.ssh_port), "User": f'"{etc.user_name()}"'}

    def remove(self, cluster: Cluster) -> None:
        deadline = time.monotonic() + self.patience_seconds
        while files.is_locked(Places(cluster.name).keeper_lock):
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"The nodes of {cluster.name} do not end. Its keeper may be frozen, or run on another machine."
                )
            time.sleep(0.02)


PROVIDER = LocalProvider()


def _missing_from(location: str, needs: Sequence[str]) -> list[str]:
    """It looks from inside a sandbox, which also shows that one can be made."""
    if not sandbox.is_root_folder(location) and not os.access(f"{location}/bin/python3", os.X_OK):
        what = "has neither bin/python3 nor usr/ and etc/" if os.path.isdir(location) else "is not a folder"
        raise BadRequestError("image", f"{location} {what}. An image is a Python environment or a root folder.")
    check = ["--size", "4096", "--tmpfs", "/dev/shm", "--", "python3", "-c", kit.script("check_image.py")]
    found = sandbox.run([*sandbox.bare_command(location), *check, *needs], sandbox.environment(location))
    missing = [line.removeprefix("missing ") for line in found.stdout.splitlines() if line.startswith("missing ")]
    if found.returncode and not missing:
        said = found.stderr.strip()[-500:]
        if said.startswith("bwrap:") and "execvp" not in said:
            raise ClusterError(f"Cannot make a node ({said}). {_USER_NAMESPACES}")
        raise BadRequestError("image", f"python3 does not run in {location} ({said}). Install it there.")
    return missing


def _checked_mount(mount: Mount, location: str) -> Mount:
    source = os.path.realpath(os.path.expanduser(mount.source))
    if not os.path.isdir(source) or not os.access(source, os.R_OK | os.X_OK):
        raise BadRequestError("mounts", f"{source} is not a folder that you can read. Create it, or correct the path.")
    if Path(source).is_relative_to((files.home() / "clusters").resolve()):
        raise BadRequestError("mounts", f"{source} would be deleted with the cluster that it lies in. Move it out.")
    for folder in [] if sandbox.is_root_folder(location) else sandbox.folders_of(location):
        if Path(folder).is_relative_to(mount.target) and source != os.path.realpath(mount.target):
            raise BadRequestError(
                "mounts", f"A mount at {mount.target} would hide the image's {folder}. Choose another."
            )
    return dataclasses.replace(mount, source=source)


def _free_network(taken: Iterable[Allotment]) -> str:
    """By chance, since other users' clusters cannot be seen."""
    networks = {each.network for each in taken}
    while (network := f"127.{random.SystemRandom().randrange(1, 255)}.{os.urandom(1)[0]}") in networks:
        pass
    return network


def _free_port(preferred: int, taken: set[int]) -> int:
    for port in [preferred] * bool(preferred) + random.SystemRandom().sample(_PORTS, len(_PORTS)):
        with contextlib.suppress(OSError), socket.socket() as probe:
            if port not in taken:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(("", port))
                return port
    raise ClusterError(f"No port from {_PORTS[0]} to {_PORTS[-1]} is free. End some of the programs that use them.")


def _choose_gpus(spec: Spec, own: list[str], taken: Mapping[str, Allotment]) -> list[str]:
    """A cluster keeps its GPUs while it is stopped, so that it can always start again."""
    needed = spec.nodes * spec.gpus
    if needed <= len(own):
        return own[:needed]
    devices = attached_gpus()
    holders = {device: name for name, each in taken.items() for device in each.gpus}
    chosen = own + [device for device in devices if device not in holders and device not in own]
    if len(chosen) < needed:
        held = f", of which {len(holders)} belong to {', '.join(sorted(set(holders.values())))}" * bool(holders)
        raise BadRequestError(
            "gpus",
            f"The cluster needs {needed} GPU{'s' * (needed > 1)} in all, and this machine has "
            f"{len(devices) or 'none'}{held}. Ask for fewer nodes or fewer GPUs.",
        )
    return chosen[:needed]


def _tail(path: Path) -> str:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _LOG_BYTES))
        return file.read().decode(errors="replace")
    return ""
