"""Libraries that write from C, C++ or Rust, where Python's `open` doesn't see them."""

import contextlib
import os
import sys
import tempfile
import urllib.parse
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from halay._auto.effects import looking, names, opening, single
from halay._auto.effects.calls import make_single, redirect_reader
from halay._auto.effects.originals import directly, is_direct, replace
from halay._auto.imports import when_imported
from halay._auto.lockstep import lockstep

# A rank only reads a larger database, which is most likely a data set.
_MOST_DATABASE_BYTES = 64 << 20

_database_copies: dict[str, str] = {}
_mute_writers: "weakref.WeakSet[Any]" = weakref.WeakSet()


def install() -> None:
    when_imported("torch", _patch_torch)
    when_imported("torch.export", lambda module: make_single(module, "save", {"f": 1}, otherwise=_write_shadow))
    when_imported("safetensors", _patch_safetensors)
    when_imported("h5py", lambda module: replace(module.File, "__init__", _open_hdf5))
    when_imported("sqlite3.dbapi2", lambda module: replace(module, "connect", _connect))
    when_imported("huggingface_hub.file_download", lambda module: replace(module, "hf_hub_download", _fetch))
    when_imported("huggingface_hub._snapshot_download", lambda module: replace(module, "snapshot_download", _fetch))
    for name in ("tensorboard.summary.writer.event_file_writer", "tensorboardX.event_file_writer"):
        when_imported(name, _patch_event_writer)
    if not lockstep.is_leader:
        os.environ["WANDB_MODE"] = "disabled"
        when_imported("wandb", lambda module: replace(module, "init", _init_disabled))


def _write_shadow(act: Callable[[str], Any], path: Any) -> Any:
    with names.scratch_file(name := names.absolute(path)) as scratch, directly():
        result = act(scratch)
        descriptor = os.open(scratch, os.O_RDONLY)
    names.keep_shadow(name, descriptor)
    return result


def _patch_torch(torch: ModuleType) -> None:
    make_single(torch.serialization, "save", {"f": 1}, otherwise=_write_shadow)
    vars(torch)["save"] = torch.serialization.save
    for kind in (torch.jit.ScriptModule, torch.jit.RecursiveScriptModule):
        make_single(kind, "save", {"f": 1}, otherwise=_write_shadow)
    redirect_reader(torch.jit, "load", "f")


def _patch_safetensors(module: ModuleType) -> None:
    make_single(module, "serialize_file", {"filename": 1}, otherwise=_write_shadow)
    reader = module.safe_open

    def open_real(_: type, filename: Any, *args: Any, **kwargs: Any) -> Any:
        return reader(looking.settle(filename), *args, **kwargs)

    # Still a class, since annotations name it.
    vars(module)["safe_open"] = type("safe_open", (), {"__new__": open_real, "__doc__": reader.__doc__})


def _open_or_copy(what: str, path: Any, perform: Callable[[Any], Any], copy: Callable[[Any], Any]) -> Any:
    """The writer opens the file, and each other rank opens what `copy` gives it, which is made first."""
    copies: list[Any] = []
    opened: list[Any] = []

    def make_copy(target: Any) -> None:
        with directly():
            copies.append(copy(target))

    def open_copy(target: Any) -> None:
        if not copies:
            make_copy(target)
        with directly():
            opened.append(perform(copies[0]))

    single.share(f"copying {what}", single.nothing, [path], meanwhile=make_copy)
    single.share(
        f"opening {what}", lambda real: opened.append(perform(real)), [path], meanwhile=open_copy, otherwise=open_copy
    )
    if not opened:  # This rank's own host has refused.
        open_copy(names.translate(path))
    if single.can_share():  # Nothing tells when it is closed.
        names.unsettled.add(names.absolute(names.translate(path)))
    return opened[0]


def _open_hdf5(original: Callable[..., None], file: Any, /, name: Any, mode: str = "r", *args: Any, **kw: Any) -> None:
    if is_direct() or not names.is_path(name) or kw.get("backing_store") is False:
        return original(file, name, mode, *args, **kw)
    if mode == "r":
        return original(file, looking.settle(name), mode, *args, **kw)
    with contextlib.ExitStack() as stack:

        def copy(target: Any) -> str:
            scratch = stack.enter_context(names.scratch_file(names.absolute(target)))
            if mode in ("r+", "a"):
                opening.copy_for_update(target, scratch)
            return scratch

        _open_or_copy("an HDF5 file", name, lambda target: original(file, target, mode, *args, **kw), copy)


def _connect(original: Callable[..., Any], /, database: Any, *args: Any, **kwargs: Any) -> Any:
    path, query = os.fsdecode(database) if names.is_path(database) else "", ""
    if kwargs.get("uri") and path.startswith("file:"):
        parts = urllib.parse.urlsplit(path)
        path, query = urllib.parse.unquote(parts.path), parts.query
    if path in ("", ":memory:") or "mode=memory" in query or single.is_own_business([path]):
        return original(database, *args, **kwargs)

    def connect(target: str, query: str = query) -> Any:
        return original(f"file:{urllib.parse.quote(target)}?{query}", *args, **kwargs | {"uri": True})

    def perform(target: str | tuple[str, str]) -> Any:
        return connect(target) if isinstance(target, str) else connect(*target)

    def copy(target: str) -> str | tuple[str, str]:
        if os.path.isfile(target) and os.path.getsize(target) > _MOST_DATABASE_BYTES:
            return target, "mode=ro"
        return _copy_database(original, names.absolute(target))

    return _open_or_copy("a database", path, perform, copy)


def _copy_database(connect: Callable[..., Any], name: str) -> str:
    """All of this rank's connections to a database go to one copy, so each sees what the others commit."""

    def stop_if_busy(status: int, *_: int) -> None:
        if status in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            raise BlockingIOError

    sqlite3 = sys.modules["sqlite3"]
    if name not in _database_copies:
        names.private.add(folder := tempfile.mkdtemp(prefix="halay-"))
        _database_copies[name] = os.path.join(folder, "copy")
    source = f"file:{urllib.parse.quote(name)}?mode=ro" if os.path.isfile(name) else "file::memory:"
    with (
        contextlib.closing(connect(source, uri=True, timeout=0)) as real,
        contextlib.closing(connect(_database_copies[name], timeout=0)) as copy,
        contextlib.suppress(BlockingIOError),  # The script has a transaction open, on this copy too.
    ):
        real.backup(copy, progress=stop_if_busy)
    return _database_copies[name]


def _fetch(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The hub's client downloads in threads and in Rust. It locks its cache, so a rank may also fetch by itself."""
    key = "local_dir" if kwargs.get("local_dir") else "cache_dir"
    folder = os.path.expanduser(kwargs.get(key) or sys.modules["huggingface_hub.constants"].HF_HUB_CACHE)

    def fetch(target: Any) -> Any:
        with directly():
            return original(*args, **kwargs | ({} if target == folder else {key: target}))

    return single.share("a download from the hub", fetch, [folder], otherwise=fetch)


def _patch_event_writer(module: ModuleType) -> None:
    """TensorBoard writes from a thread, and through TensorFlow's C++ if that is installed."""

    def start(original: Callable[..., None], writer: Any, /, logdir: Any, *args: Any, **kwargs: Any) -> None:
        def perform(target: Any = logdir) -> None:
            original(writer, target, *args, **kwargs)
            _mute_writers.discard(writer)

        _mute_writers.add(writer)
        writer._logdir = logdir
        single.share("starting a TensorBoard log", perform, [] if "://" in str(logdir) else [logdir])

    def add(original: Callable[..., None], writer: Any, /, *args: Any, **kwargs: Any) -> None:
        if writer not in _mute_writers:
            original(writer, *args, **kwargs)

    def finish(original: Callable[..., None], writer: Any, /) -> None:
        def call() -> None:
            add(original, writer)

        single.share("flushing a TensorBoard log", call, meanwhile=call, otherwise=call, reads=True, is_minor=True)

    replace(module.EventFileWriter, "__init__", start)
    for name, wrapper in (("add_event", add), ("reopen", add), ("flush", finish), ("close", finish)):
        replace(module.EventFileWriter, name, wrapper)


def _init_disabled(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs | {"mode": "disabled"})
