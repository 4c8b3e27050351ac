"""Files that several processes share: whole or not at all, locked by the kernel, and marked with their format."""

import contextlib
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from halay._cluster.errors import ClusterError
from halay._config import read_state_folder

FORMAT = 1
DRAFT = ".draft-"


def home() -> Path:
    if chosen := os.environ.get("HALAY_HOME"):
        return Path(chosen).expanduser().absolute()
    return read_state_folder()


def replace(path: Path, text: str, mode: int = 0o600) -> None:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(prefix=DRAFT, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(os.fsencode(text))
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    except BaseException:
        Path(draft).unlink(missing_ok=True)
        raise


def write_versioned(path: Path, fields: Mapping[str, Any]) -> None:
    replace(path, json.dumps({"format": FORMAT, **fields}, indent=2) + "\n")


@contextlib.contextmanager
def reading_versioned(path: Path) -> Iterator[dict[str, Any]]:
    """Whatever is amiss with the fields, as the block finds it, is reported as damage to the file."""
    try:
        fields = json.loads(path.read_bytes())
        if (found := fields.pop("format")) > FORMAT:
            raise ClusterError(f"{path} has format {found}, and this Halay reads up to {FORMAT}. Use a newer Halay.")
        yield fields
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ClusterError(f"{path} is damaged ({error}). Repair it, or move it away.") from None


@contextlib.contextmanager
def locked(path: Path, on_wait: Callable[[], object] = lambda: None) -> Iterator[int]:
    """The lock ends with the last process that has its descriptor. `on_wait` is called if another holds it."""
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                on_wait()
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):  # The holder may have made it anew.
                yield descriptor
                return
        finally:
            os.close(descriptor)


def is_locked(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def remove(path: Path) -> None:
    """It follows no link, and copes with the read-only folders that package caches make."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    try:
        shutil.rmtree(path)
    except PermissionError:
        path.chmod(0o700)
        for parent, folders, _ in os.walk(path):
            for folder in (Path(parent, name) for name in folders):
                if not folder.is_symlink():
                    folder.chmod(0o700)
        shutil.rmtree(path)
