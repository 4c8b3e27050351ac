"""The command line of bubblewrap: a node's root is put together entry by entry, so that it can have new ones."""

import functools
import glob
import os
import shutil
import site
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from halay._cluster import keys, kit
from halay._cluster.errors import ClusterError
from halay._cluster.frameworks import FRAMEWORKS
from halay._cluster.local.layout import Allotment, Places, number_of
from halay._cluster.model import Cluster
from halay._config import CLUSTER_HOSTFILE

HOME = "/halay/home"
OWN_ETC = "/halay/etc"
# Links into OWN_ETC, where a file can be replaced while the node runs.
ETC_ENTRIES = ("hosts", "passwd", "group", "nsswitch.conf", "ssh")
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PATH_OF_A_ROOT = f"/opt/venv/bin:/opt/conda/bin:{_SYSTEM_PATH}"
_OF_EVERY_GPU = ("/dev/nvidiactl", "/dev/nvidia-uvm*", "/dev/nvidia-modeset", "/dev/nvidia-caps")
_PRIVATE = ("/dev", "/proc", "/sys", "/run", "/tmp", "/etc/resolv.conf")
_ASK_SECONDS = 60
_FIND_FOLDERS = """
import importlib.util, os, sys
halay = importlib.util.find_spec("halay")
packages = [os.path.dirname(folder) for folder in (halay and halay.submodule_search_locations) or ()]
bases = [sys.prefix, sys.base_prefix, os.getenv("PYTHONUSERBASE", "")]
print(*filter(os.path.isdir, bases + sys.path + packages), sep="\\n")
"""


def is_root_folder(location: str) -> bool:
    """A system's own Python lies in /usr, which is an environment. So is any folder with no /usr of its own."""
    return all(os.path.isdir(f"{location}/{name}") for name in ("usr/bin", "etc")) and not any(
        os.path.exists(f"{location}/{name}") for name in ("pyvenv.cfg", "conda-meta")
    )


def root_of(location: str) -> Path:
    return Path(location if is_root_folder(location) else "/")


def bare_command(location: str, own_paths: Collection[str] = ()) -> list[str]:
    """Append further options and the command. `own_paths` are left out of the image, for the caller to fill."""
    program = shutil.which("bwrap")
    if program is None:
        raise ClusterError("Local clusters need bubblewrap. Install the system's or conda-forge's bubblewrap package.")
    command = [program, "--unshare-pid", "--unshare-uts", "--unshare-ipc", "--die-with-parent", "--new-session"]
    if os.geteuid() == 0:  # Root's sshd changes its user, so needs most privileges. Without this one, mounts stay.
        command += ["--cap-drop", "CAP_SYS_ADMIN"]
    command += _expose(root_of(location), PurePosixPath("/"), [PurePosixPath(p) for p in (*_PRIVATE, *own_paths)])
    command += ["--dev", "/dev", "--proc", "/proc", "--ro-bind", "/sys", "/sys", "--tmpfs", "/run"]
    command += ["--perms", "1777", "--tmpfs", "/tmp"]
    command += ["--ro-bind-try", os.path.realpath("/etc/resolv.conf"), "/etc/resolv.conf"]
    for folder in [] if is_root_folder(location) else folders_of(location):
        if folder.startswith(("/tmp/", "/run/")):
            command += ["--ro-bind", folder, folder]
    return [*command, "--chdir", "/"]


def node_command(cluster: Cluster, node: str) -> list[str]:
    """Append further options and then `boot_command`."""
    spec, places = cluster.spec, Places(cluster.name)
    links = {f"/etc/{entry}": f"{OWN_ETC}/{entry}" for entry in ETC_ENTRIES}
    if other_hostfile := FRAMEWORKS[spec.framework].other_hostfile:
        links[other_hostfile] = CLUSTER_HOSTFILE
    shown = {OWN_ETC: places.etc, kit.FOLDER: places.kit, kit.KEYS: keys.folder(spec), "/etc/mpi": places.mpi}
    command = bare_command(spec.image.location, [*links, *shown, HOME, *(mount.target for mount in spec.mounts)])
    command += ["--hostname", node, "--as-pid-1", "--bind", str(places.home), HOME]
    command += ["--perms", "1777", "--size", str(spec.shm_bytes), "--tmpfs", "/dev/shm"]
    for target, source in shown.items():
        command += ["--ro-bind", str(source), target]
    for link, target in links.items():
        command += ["--symlink", target, link]
    for mount in spec.mounts:
        command += ["--ro-bind" if mount.read_only else "--bind", mount.source, mount.target]
    first = number_of(node) * spec.gpus
    if gpus := Allotment.of(cluster).gpus[first : first + spec.gpus]:
        for device in [*gpus, *(found for pattern in _OF_EVERY_GPU for found in glob.glob(pattern))]:
            command += ["--dev-bind", device, device]
    # A file that was written beside the image's entries would be lost without a word.
    return [*command, "--remount-ro", "/"]


def boot_command(cluster: Cluster, node: str) -> list[str]:
    return ["--", *kit.BOOT, "-o", f"ListenAddress={Allotment.of(cluster).address(node)}"]


def environment(location: str) -> dict[str, str]:
    """Like a container's, it has nothing of the shell that made the cluster."""
    if is_root_folder(location):
        return {"LANG": "C.UTF-8", "PATH": _PATH_OF_A_ROOT}
    # OpenSSH or pdsh may come from conda, for a user who cannot install the system's.
    tools = [os.path.dirname(found) for found in map(shutil.which, ("ssh", "sshd", "pdsh")) if found]
    # A Python other than a virtual environment's also has what `pip install --user` has put into the real home.
    user = {} if os.path.exists(f"{location}/pyvenv.cfg") else {"PYTHONUSERBASE": site.getuserbase()}
    own = [f"{base}/bin" for base in (location, *user.values())]
    return {"LANG": "C.UTF-8", "PATH": ":".join(dict.fromkeys([*own, *_SYSTEM_PATH.split(":"), *tools])), **user}


@functools.lru_cache(maxsize=16)
def folders_of(location: str) -> list[str]:
    """Those that a Python environment is spread over, the outer ones first."""
    python = f"{location}/bin/python3"
    found = run([python, "-c", _FIND_FOLDERS], environment(location))
    if found.returncode:
        raise ClusterError(f"{python} does not run: {found.stderr.strip()[-500:]}")
    folders = {location, *found.stdout.splitlines()}
    folders |= set(map(os.path.realpath, folders))
    return sorted(each for each in folders if not any(each.startswith(f"{other}/") for other in folders))


def run(command: Sequence[str], variables: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            env=variables,
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding=sys.getfilesystemencoding(),
            errors="replace",
            timeout=_ASK_SECONDS,
        )
    except OSError as error:
        raise ClusterError(f"Cannot run {command[0]}: {error.strerror}.") from None
    except subprocess.TimeoutExpired:
        raise ClusterError(f"{command[0]} has not ended within {_ASK_SECONDS} s.") from None


def _expose(source: Path, target: PurePosixPath, holes: Sequence[PurePosixPath]) -> Iterator[str]:
    """Show a folder's entries read-only, and open up those that a hole lies in."""
    try:
        names = sorted(os.listdir(source))
    except OSError:
        names = []
    for name in names:
        outer, inner = source / name, target / name
        below = [hole for hole in holes if hole.is_relative_to(inner)]
        if inner in below:
            continue
        if outer.is_symlink() and not below:
            yield from ("--symlink", os.readlink(outer), str(inner))
        elif below:
            yield from ("--dir", str(inner))
            yield from _expose(outer, inner, below)
        else:
            yield from ("--ro-bind-try", str(outer), str(inner))
