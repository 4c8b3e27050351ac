"""Who takes part, and how each contestant's ranks are started."""

import enum
import fcntl
import importlib.metadata
import importlib.util
import socket
import struct
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from halay._bench import mpi, spread
from halay._bench.hosts import INTERFACE, NoHosts, Prefix
from halay._config import usable_cores
from halay._version import VERSION

TRAINING_PARTS = ("training", "tape", "fit")  # PyTorch, then TensorFlow's two styles
ONE_HOST_PARTS = ("allreduce", *TRAINING_PARTS)
PARTS = (*ONE_HOST_PARTS, "torch-distributed", "hosts", "recovery", "auto")
TCP = "TCP"
HALAY_BACK_END = "halay"
PEERS = ("gloo", *mpi.FAMILIES, "mirrored", "torchrun")
_INSTALL_EXTRA = 'In Halay\'s source folder, run: pip install ".[bench]"'
_GLOO_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
_TENSORFLOW_ENVIRONMENT = {
    "KERAS_BACKEND": "tensorflow",
    "TF_USE_LEGACY_KERAS": "0",
    "CUDA_VISIBLE_DEVICES": "",
    "no_grpc_proxy": "127.0.0.1",
}
# Nothing else listens on the benchmark's own hosts, so any port is free.
_FIRST_PORT = 20000
_SIOCGIFFLAGS, _IFF_UP, _IFF_LOOPBACK = 0x8913, 0x1, 0x8


class Role(enum.StrEnum):
    HALAY = "halay"
    PEER = "peer"
    REFERENCE = "reference"  # exchanges nothing, and so shows what the machine itself can do


@dataclass(frozen=True)
class Contestant:
    name: str
    role: Role
    backend: str  # a key of `rank.backends.BACKENDS`
    parts: tuple[str, ...]
    version: str
    launcher: tuple[str, ...]
    environment: Mapping[str, str] = field(default_factory=dict)
    library_aliases: Mapping[str, str] = field(default_factory=dict)  # file name to path, for the loader


@dataclass(frozen=True)
class Absence:
    key: str  # as --peers spells it where a whole peer is absent, and otherwise a contestant's name
    reason: str


def line_up(ranks: int, parts: Collection[str], peers: Collection[str]) -> tuple[list[Contestant], list[Absence]]:
    """The contestants that this machine can run, Halay's first, and those that it can't."""
    launcher = _halay_run(ranks)
    allreduce, training, tape, fit = (tuple({part} & set(parts)) for part in ONE_HOST_PARTS)
    present: list[Contestant] = []
    absent: list[Absence] = []

    torch = _installed_version("torch")
    if torch:
        present.append(Contestant("halay.torch", Role.HALAY, "halay.torch", allreduce + training, VERSION, launcher))
    elif allreduce or training:
        lacking = ["halay.torch", *({"gloo"} & set(peers))]
        absent += [Absence(key, f"PyTorch is not installed. {_INSTALL_EXTRA}") for key in lacking]
    present.append(Contestant("halay.numpy", Role.HALAY, "halay.numpy", allreduce, VERSION, launcher))
    if torch and "gloo" in peers:
        present.append(Contestant("Gloo", Role.PEER, "gloo", allreduce + training, torch, launcher, _GLOO_ON_LOOPBACK))
    if allreduce:
        _add_mpis([family for family in mpi.FAMILIES if family in peers], ranks, present, absent)
    present.append(Contestant("copy", Role.REFERENCE, "copy", allreduce, "", launcher))
    if torch:
        present.append(Contestant("control", Role.REFERENCE, "control", training, "", launcher))
    if tape or fit:
        _add_tensorflow(tape + fit, "mirrored" in peers, launcher, present, absent)
    return [contestant for contestant in present if contestant.parts], absent


def line_up_back_ends(ranks: int, peers: Collection[str]) -> tuple[list[Contestant], list[Absence]]:
    """Those of torch.distributed, Halay's first."""
    if not (torch := _installed_version("torch")):
        return [], [Absence("torch-distributed", f"PyTorch is not installed. {_INSTALL_EXTRA}")]
    launcher, parts = _halay_run(ranks), ("collectives", "ddp", "fsdp2")
    present = [Contestant(HALAY_BACK_END, Role.HALAY, "halay", parts, VERSION, launcher)]
    if "gloo" in peers:
        present.append(Contestant("Gloo", Role.PEER, "gloo", parts, torch, launcher, _GLOO_ON_LOOPBACK))
    return [*present, Contestant("control", Role.REFERENCE, "control", ("ddp",), "", launcher)], []


def line_up_on_hosts(hosts: Sequence[Prefix], ranks_per_host: int, peers: Collection[str]) -> list[Contestant]:
    if not (torch := _installed_version("torch")):
        raise NoHosts(f"PyTorch is not installed. {_INSTALL_EXTRA}")
    halay, gloo, tcp = (spread.launcher(hosts, ranks_per_host, _FIRST_PORT + 100 * number) for number in range(3))
    parts = ("allreduce", "training")
    present = [Contestant("halay.torch", Role.HALAY, "halay.torch", parts, VERSION, halay)]
    if "gloo" in peers:
        present.append(Contestant("Gloo", Role.PEER, "gloo", parts, torch, gloo, {"GLOO_SOCKET_IFNAME": INTERFACE}))
    return [*present, Contestant(TCP, Role.REFERENCE, "tcp", ("allreduce",), "", tcp)]


def line_up_for_recovery(peers: Collection[str]) -> tuple[dict[str, str], list[Absence]]:
    """Each contestant's version by its name. These have a job for each turn, and so no launcher of their own."""
    if not (torch := _installed_version("torch")):
        lacking = ["recovery", *({"torchrun"} & set(peers))]
        return {}, [Absence(key, f"PyTorch is not installed. {_INSTALL_EXTRA}") for key in lacking]
    return {"halay": VERSION} | ({"torchrun": torch} if "torchrun" in peers else {}), []


def lack_of_torch(part: str) -> list[Absence]:
    return [] if _installed_version("torch") else [Absence(part, f"PyTorch is not installed. {_INSTALL_EXTRA}")]


def _halay_run(ranks: int) -> tuple[str, ...]:
    return sys.executable, "-m", "halay", "run", "-np", str(ranks)


def _add_tensorflow(
    parts: tuple[str, ...], with_peer: bool, launcher: tuple[str, ...], present: list[Contestant], absent: list[Absence]
) -> None:
    def enter(name: str, role: Role, backend: str, version: str) -> None:
        present.append(Contestant(name, role, backend, parts, version, launcher, _TENSORFLOW_ENVIRONMENT))

    if not (tensorflow := _installed_version("tensorflow")):
        lacking = ["halay.tensorflow", *(["mirrored"] if with_peer else [])]
        absent += [Absence(key, "TensorFlow is not installed. Run: pip install tensorflow") for key in lacking]
        return
    enter("halay.tensorflow", Role.HALAY, "halay.tensorflow", f"{VERSION}, {tensorflow}, {_installed_version('keras')}")
    if with_peer and _has_only_loopback():
        enter("MultiWorkerMirrored", Role.PEER, "mirrored", tensorflow)
    elif with_peer:
        reason = "its server takes work from any network, with no password, so it runs only where there is none."
        command = "unshare --net --map-root-user sh -c 'ip link set lo up && exec halay bench'"
        absent.append(Absence("mirrored", f"{reason} Run: {command}"))
    enter("TensorFlow control", Role.REFERENCE, "tensorflow control", "")


def _has_only_loopback() -> bool:
    with socket.socket(socket.AF_UNIX) as handle:
        requests = (struct.pack("40s", name.encode()) for _, name in socket.if_nameindex())
        flags = [struct.unpack_from("16xH", fcntl.ioctl(handle, _SIOCGIFFLAGS, each))[0] for each in requests]
    return all(each & _IFF_LOOPBACK for each in flags if each & _IFF_UP)


def _add_mpis(families: list[str], ranks: int, present: list[Contestant], absent: list[Absence]) -> None:
    if not _installed_version("mpi4py"):
        absent += [Absence(family, f"mpi4py is not installed. {_INSTALL_EXTRA}") for family in families]
        return
    installations = mpi.find_installations(mpi.search_folders()) if families else []
    crowded = ranks > usable_cores()
    for family in families:
        found = [each for each in installations if each.family == family]
        usable = [each for each in found if not crowded or each.can_yield()]
        if not found:
            reason = f"no mpiexec of {mpi.FAMILIES[family]}, with its library, is beside Python or on PATH."
            absent.append(Absence(family, f"{reason} Run: pip install {family}"))
        for each in found:
            if each in usable:
                launcher, environment = mpi.settings(each, ranks, crowded)
                present.append(
                    Contestant(
                        each.name,
                        Role.PEER,
                        "mpi",
                        ("allreduce",),
                        each.version,
                        launcher,
                        environment,
                        each.aliases,
                    )
                )
            else:
                reason = f"version {each.version} never yields, so its ranks can't share cores."
                absent.append(Absence(each.name if usable else family, f"{reason} Run: pip install {family}"))


def _installed_version(package: str) -> str | None:
    if importlib.util.find_spec(package) is None:
        return None
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return package
