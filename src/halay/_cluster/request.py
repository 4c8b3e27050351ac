"""From what a user has typed to a spec, or to a refusal that names the field."""

import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import PurePosixPath

from halay._cluster.errors import BadRequestError
from halay._cluster.frameworks import FRAMEWORKS
from halay._cluster.kit import RUNTIME
from halay._cluster.model import NAME, Image, Mount, Spec
from halay._launch.hosts import MAX_RANKS_ON_A_HOST

MOST_NODES = 1000
DEFAULT_TARGET = "/workspace"
_SHM_BYTES = range(16 << 20, (64 << 40) + 1)
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,6})?) ?([KMGT])(?:i|i?B)?", re.IGNORECASE | re.ASCII)
_VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.ASCII | re.DOTALL)
# A node is made of these. A mount may neither cover one nor lie in one.
_SYSTEM_FOLDERS = (
    "/bin",
    "/dev",
    "/etc",
    "/halay",
    "/job",
    "/lib",
    "/lib64",
    "/proc",
    "/sbin",
    "/sys",
    "/usr",
    RUNTIME,
)
_SYSTEM_VARIABLES = ("PATH", "SHELL", "HOME", "HOSTNAME")


@dataclass(frozen=True)
class Request:
    name: str
    nodes: int = 2
    provider: str = "local"
    framework: str = "horovod"
    image: str = ""  # Empty for the catalogue's first that fits.
    gpus: int = 0
    slots: int | None = None  # One for each GPU, or else 1.
    shm_size: str = "1G"
    mounts: Sequence[str] = ()  # SOURCE[:TARGET][:ro]
    variables: Sequence[str] = ()  # NAME=VALUE
    context: str = ""
    namespace: str = ""


def check_choices(request: Request, providers: Collection[str]) -> None:
    """What must hold before an image can be looked up."""
    if not NAME.fullmatch(request.name):
        raise BadRequestError(
            "name",
            f"{request.name[:80]!r} cannot name a cluster. Use up to 40 lower-case letters, digits and hyphens, "
            "with a letter first and no hyphen last.",
        )
    check_among("provider", request.provider, providers)
    check_among("framework", request.framework, FRAMEWORKS)


def check_among(field: str, value: str, known: Collection[str]) -> None:
    if value not in known:
        raise BadRequestError(field, f"{value[:80]!r} is not a {field}. Choose one of {', '.join(known)}.")


def make_spec(request: Request, image: Image) -> Spec:
    slots = max(request.gpus, 1) if request.slots is None else request.slots
    check_node_count(request.nodes)
    _check_range("gpus", "GPUs for each node", request.gpus, 0, MAX_RANKS_ON_A_HOST)
    _check_range("slots", "slots for each node", slots, 1, MAX_RANKS_ON_A_HOST)
    mounts = [_parse_mount(text) for text in request.mounts]
    _check_targets(mounts)
    return Spec(
        request.name,
        request.provider,
        request.framework,
        image,
        request.nodes,
        request.gpus,
        slots,
        _parse_size(request.shm_size),
        mounts,
        dict(map(_parse_variable, request.variables)),
        request.context,
        request.namespace,
    )


def check_node_count(count: int) -> None:
    _check_range("nodes", "nodes", count, 1, MOST_NODES)


def is_text(text: str) -> bool:
    """Whether a node's variables, commands and files can hold it."""
    return "\0" not in text and text.encode(errors="replace").decode() == text


def spell_size(size: int) -> str:
    unit = next((index for index in (4, 3, 2) if size % 1024**index == 0), 2)
    return f"{size / 1024**unit:g} {' KMGT'[unit]}iB"


def _check_range(field: str, what: str, number: int, least: int, most: int) -> None:
    if not least <= number <= most:
        raise BadRequestError(field, f"The number of {what} must be from {least} to {most}, not {number}.")


def _parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    size = int(Decimal(match[1]) * 1024 ** " KMGT".index(match[2].upper())) if match else 0
    if size not in _SHM_BYTES:
        raise BadRequestError(
            "shm_size", f"{text[:80]!r} is not a shared-memory size from 16M to 64T. Give one with its unit, as in 8G."
        )
    return size


def _parse_variable(text: str) -> tuple[str, str]:
    if not (match := _VARIABLE.fullmatch(text)) or not is_text(text):
        raise BadRequestError("variables", f"{text[:80]!r} does not set a variable. Write NAME=VALUE.")
    if match[1] in _SYSTEM_VARIABLES:
        raise BadRequestError(
            "variables", f"A node needs its own {match[1]}. Set it for one command instead: env {match[1]}=... COMMAND"
        )
    return match[1], match[2]


def _parse_mount(text: str) -> Mount:
    source, *rest = text.split(":")
    mode = rest.pop() if rest and rest[-1] in ("ro", "rw") else "rw"
    if not source or len(rest) > 1 or not text.isprintable() or (rest and not rest[0].startswith("/")):
        raise BadRequestError(
            "mounts",
            f"{text[:200]!r} is not a mount. It needs a source, and its path in the nodes must start with /. "
            "Neither may hold a colon.",
            command_hint="Write SOURCE, SOURCE:TARGET or SOURCE:TARGET:ro.",
        )
    target = posixpath.normpath("/" + rest[0].lstrip("/")) if rest else DEFAULT_TARGET
    if target in ("/", "/tmp", "/run") or any(map(PurePosixPath(target).is_relative_to, _SYSTEM_FOLDERS)):
        raise BadRequestError(
            "mounts", f"A node needs {target} for itself. Mount {source} elsewhere, such as at /data."
        )
    return Mount(source, target, mode == "ro")


def _check_targets(mounts: Sequence[Mount]) -> None:
    """A target inside another would need a folder to be made in the user's storage."""
    for index, one in enumerate(mounts):
        for other in mounts[:index]:
            outer, inner = sorted((one.target, other.target))
            if PurePosixPath(inner).is_relative_to(outer):
                raise BadRequestError(
                    "mounts",
                    f"{other.source} and {one.source} would both lie in {outer}. "
                    "Give each a path of its own in the nodes, such as /data.",
                    command_hint="Write SOURCE:/data.",
                )
