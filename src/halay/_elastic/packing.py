"""Turns a value into a pickle and the bytes of its arrays, for other ranks and for checkpoints.

Arrays stay out of the pickle. So they are not copied, and their form does not depend on NumPy's version.
"""

import io
import pickle
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from halay import _native
from halay._api.calls import Preparing
from halay._api.objects import broadcast_object
from halay._request import Kind, Request, Signature, TensorSpec
from halay._runtime.process_sets import global_process_set

Block: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]
# Live objects that a value may point at, by a key that means the same in every process.
Shared: TypeAlias = Mapping[Hashable, object]

_PROTOCOL = 4


class Packed(NamedTuple):
    outline: bytes
    blocks: list[Block]


def pack(value: object, shared: Shared | None = None) -> Packed:
    """The blocks are views of the value's arrays."""
    try:
        # The script's own classes go by name if they can, so that a resumed job runs its present code.
        return _pack_with(pickle.Pickler, value, shared or {})
    except (pickle.PicklingError, AttributeError, TypeError):
        import cloudpickle

        return _pack_with(cloudpickle.CloudPickler, value, shared or {})


def unpack(packed: Packed, shared: Shared | None = None) -> Any:
    """The arrays are views of the blocks."""
    arrays: dict[int, object] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> object:
            if reference[0] == "shared":
                return (shared or {})[reference[1]]
            _, index, dtype, shape = reference
            return arrays.setdefault(index, np.ndarray(shape, dtype, packed.blocks[index]))

    return Unpickler(io.BytesIO(packed.outline)).load()


def broadcast(packed: Packed | None, root: int, name: str) -> Packed:
    """The root gives what the others get."""
    layout = None if packed is None else (packed.outline, [block.size for block in packed.blocks])
    outline, sizes = broadcast_object(layout, root, name) or (b"", [])
    with Preparing(Kind.BROADCAST, name, global_process_set) as engine:
        blocks = [np.empty(size, np.uint8) for size in sizes] if packed is None else packed.blocks
    if blocks:
        signature = Signature(Kind.BROADCAST, tuple(TensorSpec("uint8", 1, (size,)) for size in sizes), root=root)
        addresses = list(map(_native.address_of, blocks))
        targets = [address if packed is None else None for address in addresses]
        engine.run(Request(signature, name, addresses, targets, owner=blocks))
    return Packed(outline, blocks)


def _pack_with(base: type[pickle.Pickler], value: object, shared: Shared) -> Packed:
    keys = {id(item): key for key, item in shared.items()}
    blocks: list[Block] = []
    # With the array itself, so that a temporary one's id is not used again.
    seen: dict[int, tuple[int, object]] = {}

    class Pickler(base):  # type: ignore[valid-type,misc]
        def persistent_id(self, item: Any) -> object:
            if id(item) in keys:
                return "shared", keys[id(item)]
            if type(item) is not np.ndarray or item.dtype.hasobject or not item.itemsize:
                return None
            if id(item) not in seen:
                seen[id(item)] = len(blocks), item
                blocks.append(np.ascontiguousarray(item).reshape(-1).view(np.uint8))
            is_basic = item.dtype.kind in "biufcmMSU" and item.dtype.type.__module__ == "numpy"
            return "array", seen[id(item)][0], item.dtype.str if is_basic else item.dtype, item.shape

    file = io.BytesIO()
    Pickler(file, _PROTOCOL).dump(value)
    return Packed(file.getvalue(), blocks)
