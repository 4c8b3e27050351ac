"""Writes ordinary, whole checkpoints, with one gathered tensor in memory at a time."""

import contextlib
import functools
import io
import json
import os
import pickle
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from halay._auto.effects import single
from halay._auto.imports import when_imported
from halay._auto.lockstep import lockstep
from halay._auto.shard import _compat, meetings, store
from halay._auto.shard.store import Store
from halay._auto.shard.tensor import Spread, whole

_SAFETENSORS_DTYPES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "complex64": "C64", "bool": "BOOL",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8",
    "uint64": "U64", "uint32": "U32", "uint16": "U16", "uint8": "U8",
}  # fmt: skip


class _Archive:
    """Stands before torch's writer. The pickle holds hollow storages, whose contents are gathered when they are due."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self._hollow: dict[Store, torch.UntypedStorage] = {}
        self._stores: dict[int, Store] = {}
        self.error: Exception | None = None

    def storage_for(self, store: Store) -> torch.UntypedStorage:
        if store not in self._hollow:
            self._hollow[store] = _compat.hollow_storage(id(store), store.count * store.piece.element_size())
            self._stores[_compat.storage_key(self._hollow[store])] = store
        return self._hollow[store]

    def write_record(self, name: str, data: Any, size: int) -> None:
        if isinstance(data, torch.UntypedStorage) and (store := self._stores.get(_compat.storage_key(data))):
            data = store.gather(0, store.count)[0].cpu().untyped_storage()
        if self.error is None:
            try:
                self._writer.write_record(name, data, size)
            except Exception as error:  # The other ranks still need this one for their gathering.
                self.error = error


class _Nowhere(io.RawIOBase):
    def write(self, data: Any) -> int:
        return memoryview(data).nbytes


class _Saving:
    def __init__(self) -> None:
        self.archive: _Archive | None = None
        self.archives_begun = 0

    def write(self, write: Callable[..., None], value: Any, writer: Any, *args: Any) -> None:
        if not store.living:
            return write(value, writer, *args)
        before, self.archive = self.archive, _Archive(writer)
        self.archives_begun += 1
        try:
            write(value, self.archive, *args)
            if self.archive.error:
                raise self.archive.error
        finally:
            self.archive = before


_saving = _Saving()


def install() -> None:
    Spread.recipe = _recipe
    _compat.around_archive(_saving.write)
    vars(torch)["save"] = vars(torch.serialization)["save"] = _streaming(torch.save)
    when_imported("safetensors.torch", _patch_safetensors)


def _recipe(tensor: Spread, protocol: Any) -> Any:
    if _saving.archive is None:  # Plain pickle.
        return whole(tensor).requires_grad_(tensor.requires_grad).__reduce_ex__(protocol)
    storage = _saving.archive.storage_for(tensor._halay_store)
    return _compat.tensor_recipe(storage, tensor, int(tensor.storage_offset()), tensor.requires_grad)


def _streaming(save: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(save)
    def save_whole(obj: Any, f: Any, pickle_module: Any = pickle, *args: Any, **kwargs: Any) -> None:
        if not (store.living and _holds_spread(obj, pickle_module)):
            return save(obj, f, pickle_module, *args, **kwargs)

        def write(target: Any) -> None:
            begun = _saving.archives_begun
            try:
                save(obj, target, pickle_module, *args, **kwargs)
            except (OSError, RuntimeError):
                if _saving.archives_begun == begun:  # It could not open the file.
                    save(obj, _Nowhere(), pickle_module, *args, **kwargs)
                raise

        if not isinstance(f, str | os.PathLike):
            return write(f)
        _write_once("torch.save", f, write, lambda _: write(_Nowhere()))

    return save_whole


def _write_once(what: str, path: Any, write: Callable[[Any], None], help_only: Callable[[Any], None]) -> None:
    """Unlike other writes, this one needs every rank."""
    meetings.meet(f"{what} of a spread model")
    if single.can_share():
        single.share(what, write, [path], meanwhile=help_only, otherwise=help_only, is_anywhere=True)
    else:
        (write if lockstep.is_leader else help_only)(path)


def _holds_spread(value: Any, pickle_module: Any) -> bool:
    found: list[Spread] = []

    class Searcher(pickle_module.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if isinstance(item, Spread):
                found.append(item)
            return 0 if found or isinstance(item, Tensor | torch.UntypedStorage) else None

    with contextlib.suppress(Exception):  # The real save raises it again.
        Searcher(_Nowhere(), pickle.HIGHEST_PROTOCOL).dump(value)
    return bool(found)


def _patch_safetensors(module: ModuleType) -> None:
    save_file, save = module.save_file, module.save

    @functools.wraps(save_file)
    def save_whole_file(tensors: Any, filename: Any, metadata: dict[str, str] | None = None) -> None:
        if not (isinstance(tensors, dict) and any(isinstance(tensor, Spread) for tensor in tensors.values())):
            save_file(tensors, filename, metadata)
            return

        def help_only(_: Any) -> None:
            for _ in _safetensors_parts(tensors, metadata):
                pass

        def write(target: Any) -> None:
            parts = _safetensors_parts(tensors, metadata)
            try:
                # The weights may have been loaded from this very file, and still be mapped.
                with open(partial := f"{os.fspath(target)}.{os.getpid()}.part", "wb") as file:
                    file.writelines(parts)
                os.replace(partial, target)
            finally:
                for _ in parts:
                    pass
                with contextlib.suppress(OSError):
                    os.unlink(partial)

        _write_once("safetensors' save_file", filename, write, help_only)

    @functools.wraps(save)
    def save_whole(tensors: Any, metadata: dict[str, str] | None = None) -> Any:
        if isinstance(tensors, dict) and any(isinstance(tensor, Spread) for tensor in tensors.values()):
            return b"".join(_safetensors_parts(tensors, metadata))
        return save(tensors, metadata)

    vars(module).update(save_file=save_whole_file, save=save_whole)


def _safetensors_parts(tensors: dict[str, Tensor], metadata: dict[str, str] | None) -> Iterator[Any]:
    """The library's own writer wants all tensors in memory at once."""
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))  # So each is aligned.
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    start = 0
    for name in names:
        tensor = tensors[name]
        dtype, end = _SAFETENSORS_DTYPES[str(tensor.dtype).removeprefix("torch.")], start + tensor.nbytes
        header[name], start = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, end]}, end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        tensor = tensors[name].detach()
        yield (whole(tensor) if isinstance(tensor, Spread) else tensor).cpu().reshape(-1).view(torch.uint8).numpy()
