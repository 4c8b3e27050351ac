"""Who takes part, and how each contestant's ranks are started."""

import enum
import fcntl
import importlib.metadata
import importlib.util
import socket
import struct
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from halay._bench import mpi, spread
from halay._bench.horovod import HOW_TO_GET, NoHorovod, find_horovod
from halay._bench.hosts import INTERFACE, NoHosts, Prefix
from halay._config import usable_cores
from halay._version import VERSION

TRAINING_PARTS = ("training", "tape", "fit")  # PyTorch, then TensorFlow's two styles
_WITH_OWN_JOBS = ("startup", "scale", "torch-distributed", "hosts", "recovery", "auto")
PARTS = ("allreduce", "collectives", "dtypes", *TRAINING_PARTS, *_WITH_OWN_JOBS)
NEW_OUTPUT = "new output"
TCP = "TCP"
PEERS = ("gloo", *mpi.FAMILIES, "horovod", "mirrored", "torchrun")
_SHARDED = "halay.torch sharded"
_INSTALL_EXTRA = 'In Halay\'s source folder, run: pip install ".[bench]"'
_NO_TENSORFLOW = "TensorFlow is not installed. Run: pip install tensorflow"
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
    python: str | None = None  # that of another environment
    ranks: int | None = None  # if it has another number than its rivals
    is_remote: bool = False
    polls: bool = False  # it keeps a core busy even when idle, so its ranks are stopped between turns


@dataclass(frozen=True)
class Absence:
    key: str  # as --peers spells it where a whole peer is absent, and otherwise a contestant's name
    reason: str


def line_up(
    ranks: int, parts: Collection[str], peers: Collection[str], horovod: str | None = None
) -> tuple[list[Contestant], list[Absence]]:
    """The contestants that this machine can run, Halay's first, and those that it can't."""
    launcher = _halay_run(ranks)
    present: list[Contestant] = []
    absent: list[Absence] = []

    def chosen(*wanted: str) -> tuple[str, ...]:
        return tuple(part for part in wanted if part in parts)

    allreduce, calls, training = chosen("allreduce"), chosen("allreduce", "collectives"), chosen("training")
    in_torch = calls + chosen("dtypes") + training
    if torch := _installed_version("torch"):
        present.append(Contestant("halay.torch", Role.HALAY, "halay.torch", in_torch, VERSION, launcher))
        present.append(Contestant(_SHARDED, Role.HALAY, _SHARDED, training, VERSION, launcher))
    elif in_torch:
        lacking = ["halay.torch", *({"gloo"} & set(peers)), *chosen("dtypes")]
        absent += [Absence(key, f"PyTorch is not installed. {_INSTALL_EXTRA}") for key in lacking]
    present.append(Contestant("halay.numpy", Role.HALAY, "halay.numpy", calls, VERSION, launcher))
    if torch and "gloo" in peers:
        present.append(Contestant("Gloo", Role.PEER, "gloo", in_torch, torch, launcher, _GLOO_ON_LOOPBACK))
    if calls:
        _add_mpis([family for family in mpi.FAMILIES if family in peers], calls, ranks, present, absent)
    if "horovod" in peers and (allreduce or training):
        _add_horovod(horovod, allreduce + training, ranks, present, absent)
    present.append(Contestant("copy", Role.REFERENCE, "copy", allreduce, "", launcher))
    if torch:
        present.append(Contestant("control", Role.REFERENCE, "control", training, "", launcher))
    if in_tensorflow := chosen("tape", "fit"):
        _add_tensorflow(in_tensorflow, "mirrored" in peers, launcher, present, absent)
    return [contestant for contestant in present if contestant.parts], absent


def line_up_back_ends(ranks: int, peers: Collection[str]) -> tuple[list[Contestant], list[Absence]]:
    """Those of torch.distributed, Halay's first."""
    if not (torch := _installed_version("torch")):
        return [], [Absence("torch-distributed", f"PyTorch is not installed. {_INSTALL_EXTRA}")]
    launcher, parts = _halay_run(ranks), ("torch-distributed", "ddp", "fsdp2")
    present = [Contestant("halay", Role.HALAY, "halay", parts, VERSION, launcher)]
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


def halay_alone(name: str, framework: str, ranks: int) -> Contestant:
    return Contestant(name, Role.HALAY, f"halay.{framework}", (), VERSION, _halay_run(ranks), ranks=ranks)


def lack_of(package: str, key: str) -> list[Absence]:
    name = "PyTorch" if package == "torch" else package
    reason = _NO_TENSORFLOW if package == "tensorflow" else f"{name} is not installed. {_INSTALL_EXTRA}"
    return [] if _installed_version(package) else [Absence(key, reason)]


def _halay_run(ranks: int) -> tuple[str, ...]:
    return sys.executable, "-m", "halay", "run", "-H", f"localhost:{ranks}"


def _add_tensorflow(
    parts: tuple[str, ...], with_peer: bool, launcher: tuple[str, ...], present: list[Contestant], absent: list[Absence]
) -> None:
    def enter(name: str, role: Role, backend: str, version: str) -> None:
        present.append(Contestant(name, role, backend, parts, version, launcher, _TENSORFLOW_ENVIRONMENT))

    if not (tensorflow := _installed_version("tensorflow")):
        lacking = ["halay.tensorflow", *(["mirrored"] if with_peer else [])]
        absent += [Absence(key, _NO_TENSORFLOW) for key in lacking]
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


def _add_mpis(
    families: list[str], parts: tuple[str, ...], ranks: int, present: list[Contestant], absent: list[Absence]
) -> None:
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
                tuned = Contestant(
                    each.name, Role.PEER, "mpi", parts, each.version, launcher, environment, each.aliases
                )
                present += [tuned, *_with_new_output(tuned)]
            else:
                reason = f"version {each.version} never yields, so its ranks can't share cores."
                absent.append(Absence(each.name if usable else family, f"{reason} Run: pip install {family}"))


def _with_new_output(kept: Contestant) -> list[Contestant]:
    """The same MPI for a user who wants what Halay's calls give: a new array, from a malloc that nobody has tuned."""
    if "collectives" not in kept.parts:
        return []
    name, environment = f"{kept.name} ({NEW_OUTPUT})", mpi.with_usual_malloc(kept.environment)
    return [replace(kept, name=name, backend="mpi, new output", parts=("collectives",), environment=environment)]


def _add_horovod(
    python: str | None, parts: tuple[str, ...], ranks: int, present: list[Contestant], absent: list[Absence]
) -> None:
    try:
        version, launcher, environment = find_horovod(python, ranks, ranks > usable_cores())
    except NoHorovod as reason:
        absent.append(Absence("horovod", f"{reason} {HOW_TO_GET}"))
    else:
        present.append(
            Contestant("Horovod", Role.PEER, "horovod", parts, version, launcher, environment, {}, python, polls=True)
        )


def _installed_version(package: str) -> str | None:
    if importlib.util.find_spec(package) is None:
        return None
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return package
