"""Makes what TensorFlow writes from C++ happen once: checkpoints, saved models, summaries, records and caches."""

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from halay._auto import effects
from halay._auto.effects import originals, single
from halay._auto.effects.calls import read_at, with_path
from halay._auto.lockstep import lockstep
from halay._auto.patching import wrap
from halay._auto.tensorflow import _compat


def install() -> None:
    for slot, paths in _compat.FILE_CHANGES.items():
        wrap(slot, functools.partial(_change, f"tf.io.gfile's {slot[1]}", paths))
    for slot in _compat.FILE_READS:
        wrap(slot, functools.partial(read_at, "path", 0))
    wrap(_compat.WRITABLE_FILE, _Writable)
    wrap(_compat.CHECKPOINT_SAVE, _save_checkpoint)
    wrap(_compat.CHECKPOINT_RESTORE, functools.partial(read_at, "save_path", 1))
    wrap(_compat.DATASET_CACHE, _cache)
    wrap((tf.saved_model, "save"), functools.partial(effects.write_at, "tf.saved_model.save", "export_dir", 1))
    wrap((tf.saved_model, "load"), functools.partial(read_at, "export_dir", 0))
    wrap((tf.data.Dataset, "save"), functools.partial(effects.write_at, "Dataset.save", "path", 1))
    wrap((tf.io, "write_file"), _write_file)
    wrap((tf.summary, "create_file_writer"), _create_file_writer)
    wrap((tf.io.TFRecordWriter, "__init__"), _open_records)
    for name in ("flush", "close"):
        wrap((tf.io.TFRecordWriter, name), _finish_records)
    wrap((tf.io.TFRecordWriter, "__exit__"), lambda original, writer, *_: writer.close())


def _change(place: str, count: int, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    paths, rest = args[:count], args[count:]
    if len(paths) < count or any("://" in os.fsdecode(path) for path in paths):
        return effects.once(place, original, *args, **kwargs)
    return single.share(place, lambda *targets: original(*targets, *rest, **kwargs), paths)


def _save_checkpoint(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    function, prefix = with_path("file_prefix", 1, original, args, kwargs)
    if not tf.executing_eagerly():
        return function(prefix)
    return effects.write_once("a checkpoint", function, _as_path(prefix))


def _write_file(original: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
    if tf.executing_eagerly():
        return effects.write_once("tf.io.write_file", original, _as_path(filename), *args, **kwargs)
    return original(filename, *args, **kwargs) if lockstep.is_leader else tf.no_op()


def _as_path(path: Any) -> Any:
    return os.fsdecode(path.numpy()) if tf.is_tensor(path) else path


def _open_once(place: str, open_at: Callable[[Any], Any], path: Any) -> Any:
    """What `open_at` gives on a rank that is to write, and None on the others."""
    opened: list[Any] = []
    effects.write_once(place, lambda target: opened.append(open_at(target)), path)
    return opened[0] if opened else None


class _Writable:
    """A file of tf.io.gfile. The ranks meet when it is flushed or closed, and can then read it."""

    def __init__(self, original: Any, path: Any, mode: Any) -> None:
        self._is_open, self._written = False, 0
        self._file = _open_once("tf.io.gfile.GFile", lambda target: original(target, mode), path)
        self._is_open, self._path, self._is_shared = True, path, single.can_share()

    def append(self, data: bytes) -> None:
        self._written += len(data)
        if self._file is not None:
            self._file.append(data)

    def tell(self) -> int:
        return self._written if self._file is None else int(self._file.tell())

    def flush(self) -> None:
        self._finish("flush")

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._finish("close")

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            self.close()

    def _finish(self, method: str) -> None:
        if self._file is not None:
            getattr(self._file, method)()
        if self._is_shared:
            effects.once(f"GFile.{method}", single.nothing)


def _open_records(original: Any, writer: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    if not _open_once("TFRecordWriter", lambda target: original(writer, target, *args, **kwargs) or True, path):
        original(writer, os.devnull, *args, **kwargs)


def _finish_records(original: Any, writer: Any) -> None:
    original(writer)
    effects.once("the end of some records", single.nothing)


def _create_file_writer(original: Any, logdir: Any, *args: Any, **kwargs: Any) -> Any:
    if not tf.executing_eagerly() or logdir is None:
        return original(logdir, *args, **kwargs) if lockstep.is_leader else tf.summary.create_noop_writer()
    writer = _open_once("tf.summary", lambda target: original(target, *args, **kwargs), _as_path(logdir))
    return tf.summary.create_noop_writer() if writer is None else writer


def _cache(original: Any, dataset: Any, filename: Any = "", *args: Any, **kwargs: Any) -> Any:
    """A rank reads its cache while it fills it, and TensorFlow locks that. So the others fill temporary ones."""
    if lockstep.is_leader or tf.is_symbolic_tensor(filename) or not (name := os.fsdecode(_as_path(filename))):
        return original(dataset, filename, *args, **kwargs)
    with originals.directly():
        if not os.path.exists(f"{name}.index"):
            folder = tempfile.mkdtemp(prefix="halay-cache-")
            lockstep.when_leaving(functools.partial(_remove, folder))
            filename = os.path.join(folder, "cache")
    return original(dataset, filename, *args, **kwargs)


def _remove(folder: str) -> None:
    with originals.directly():
        shutil.rmtree(folder, ignore_errors=True)
