"""The files that a local node has in place of its image's."""

import contextlib
import grp
import os
import pwd
from pathlib import Path

from halay._cluster import files, kit
from halay._cluster.local import sandbox
from halay._cluster.local.layout import Allotment, Places
from halay._cluster.model import Cluster
from halay._config import usable_cores

_PROFILE = f"""\
# /etc/profile has replaced the image's PATH.
. {kit.RUNTIME}/environment
PATH=$PATH:{kit.FOLDER}
"""


def user_name() -> str:
    """A container may run under a number that has no name."""
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(os.geteuid()).pw_name
    return "user"


def write_node_files(cluster: Cluster) -> None:
    spec, places, allotment = cluster.spec, Places(cluster.name), Allotment.of(cluster)
    root = sandbox.root_of(spec.image.location)
    for folder in (places.etc, places.logs, places.home):
        folder.mkdir(mode=0o700, exist_ok=True)
    for name, text in kit.node_files(spec, allotment.ssh_port, allotment.master_port, usable_cores()).items():
        files.replace(places.kit / name, text, 0o700)
    own = {
        "hosts": "".join(f"{allotment.address(node)} {node}\n" for node in spec.node_names) + _read(Path("/etc/hosts")),
        "passwd": _passwd(root),
        "group": _group(root),
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\nservices: files\nprotocols: files\n",
        "ssh/ssh_config": kit.ssh_config(spec, allotment.ssh_port),
    }
    for name, text in own.items():
        files.replace(places.etc / name, text, 0o644)
    files.replace(places.mpi / "hostfile", kit.hostfile(spec), 0o644)
    if not (places.home / ".profile").exists():
        files.replace(places.home / ".profile", _PROFILE)


def write_discovery_script(places: Places, hosts: list[str]) -> None:
    files.replace(places.mpi / "discover_hosts.sh", "#!/bin/sh\n" + "".join(f"echo {host}\n" for host in hosts), 0o755)


def _passwd(root: Path) -> str:
    """The user may come from a directory service, and has the cluster's home here."""
    shell = "/bin/bash" if any(os.path.lexists(root / path) for path in ("usr/bin/bash", "bin/bash")) else "/bin/sh"
    own = [
        f"{user_name()}:*:{os.geteuid()}:{os.getegid()}::{sandbox.HOME}:{shell}",
        "sshd:*:65533:65534::/run/sshd:/bin/false",  # Root's sshd drops to this user.
    ]
    return _merged(own, root / "etc/passwd", ())


def _group(root: Path) -> str:
    name = "group"
    with contextlib.suppress(KeyError):
        name = grp.getgrgid(os.getegid()).gr_name
    # sshd would give a terminal to the group tty, which a user namespace cannot do.
    return _merged([f"{name}:x:{os.getegid()}:"], root / "etc/group", ("tty",))


def _merged(own: list[str], path: Path, dropped: tuple[str, ...]) -> str:
    names = {line.partition(":")[0] for line in own}.union(dropped)
    others = [line for line in _read(path).splitlines() if line.partition(":")[0] not in names]
    return "".join(f"{line}\n" for line in own + others)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
