"""Where clusters are kept: a folder for each, with its record, its keys and whatever its provider needs.

A reader takes no lock, as a record is replaced whole. An operation holds its cluster's lock from start to end, and the
store's lock for the moments in which it looks at the other clusters.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from halay._cluster import files
from halay._cluster.errors import BadRequestError, ClusterError, NotFoundError
from halay._cluster.model import NAME, Cluster, Image, Mount, Phase, Spec

_RECORD = "cluster.json"
_LOCK = "lock"


def folder(name: str) -> Path:
    if not NAME.fullmatch(name):
        raise _not_found(name)
    return files.home() / "clusters" / name


def names() -> list[str]:
    records = (files.home() / "clusters").glob(f"*/{_RECORD}")
    return sorted(record.parent.name for record in records if NAME.fullmatch(record.parent.name))


def read(name: str) -> Cluster:
    try:
        with files.reading_versioned(folder(name) / _RECORD) as fields:
            spec = fields["spec"]
            spec |= {"image": Image(**spec["image"]), "mounts": [Mount(**mount) for mount in spec["mounts"]]}
            fields.update(spec=Spec(**spec), phase=Phase(fields["phase"]))
            cluster = Cluster(**fields)
    except FileNotFoundError:
        raise _not_found(name) from None
    if cluster.name != name:  # Whatever was done with it would happen to the other cluster.
        raise ClusterError(
            f"{folder(name)} is a copied or renamed folder of the cluster {cluster.name}. "
            f"Give it that name back, or move it out of {folder(name).parent}."
        )
    return cluster


def read_others(name: str) -> list[Cluster]:
    """One that cannot be read is left out, so that it doesn't block all the rest."""
    others = []
    for other in names():
        with contextlib.suppress(ClusterError):
            others += [read(other)] if other != name else []
    return others


def write(cluster: Cluster) -> None:
    files.write_versioned(folder(cluster.name) / _RECORD, dataclasses.asdict(cluster))


@contextlib.contextmanager
def whole_store() -> Iterator[None]:
    files.home().mkdir(mode=0o700, parents=True, exist_ok=True)
    with files.locked(files.home() / _LOCK):
        yield


def check_name_is_free(name: str) -> None:
    if (folder(name) / _RECORD).exists():
        raise BadRequestError("name", f"There is a cluster named {name} already. Choose another name, or delete it.")
    # It would be deleted with the cluster.
    if any(entry.name != _LOCK and not entry.name.startswith(files.DRAFT) for entry in folder(name).glob("*")):
        raise BadRequestError("name", f"{folder(name)} has files of an earlier cluster. Move that folder away first.")


@contextlib.contextmanager
def adding(cluster: Cluster) -> Iterator[None]:
    """Enter it under the store's lock. It holds the new cluster's."""
    check_name_is_free(cluster.name)
    own = folder(cluster.name)
    own.parent.mkdir(mode=0o700, exist_ok=True)
    own.mkdir(mode=0o700, exist_ok=True)
    with files.locked(own / _LOCK):
        try:
            write(cluster)
        except BaseException:
            files.remove(own)
            raise
        yield


@contextlib.contextmanager
def holding(name: str, on_wait: Callable[[], object] = lambda: None) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(files.locked(folder(name) / _LOCK, on_wait))
        except FileNotFoundError:
            raise _not_found(name) from None
        yield


@contextlib.contextmanager
def operating_on(name: str, on_wait: Callable[[], object] = lambda: None) -> Iterator[Cluster]:
    with holding(name, on_wait):
        yield read(name)


def is_abandoned(cluster: Cluster) -> bool:
    """The command that was creating or deleting it has been killed."""
    if cluster.phase not in (Phase.CREATING, Phase.DELETING) or files.is_locked(folder(cluster.name) / _LOCK):
        return False
    return read(cluster.name) == cluster  # It may have ended well in between.


def discard_record(name: str) -> None:
    (folder(name) / _RECORD).unlink(missing_ok=True)


def remove(name: str) -> None:
    """The record goes last, so that the next command finishes what an interrupted one has left."""
    own = folder(name)
    for entry in os.listdir(own):
        if entry not in (_RECORD, _LOCK):
            files.remove(own / entry)
    with whole_store():
        files.remove(own)


def _not_found(name: str) -> NotFoundError:
    return NotFoundError(f"There is no cluster named {name[:80]!r}.", command_hint="`halay cluster list` shows yours.")
