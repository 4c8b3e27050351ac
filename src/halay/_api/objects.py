"""Collectives on Python objects, which travel as pickles."""

import itertools
import pickle
from typing import Any, TypeVar

from halay import _native
from halay._api.calls import Preparing
from halay._api.signatures import check_root
from halay._engine.engine import Engine
from halay._request import (
    ANY_ROWS,
    Addresses,
    Kind,
    Payloads,
    Request,
    Signature,
    TensorSpec,
    pack_counts,
    unpack_counts,
)
from halay._runtime import current
from halay._runtime.process_sets import ProcessSet, global_process_set
from halay._transport import rehearsal

_Object = TypeVar("_Object")
_BYTES = (TensorSpec("uint8", 1, (ANY_ROWS,)),)


def broadcast_object(
    obj: _Object, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> _Object:
    """Return the root's `obj` on every rank. What the others pass is ignored."""
    with Preparing(Kind.ALLGATHER, name, process_set) as engine:
        root = check_root(root_rank, engine.members.ranks)
        if current.require_session().is_aside:
            rehearsal.refuse("broadcast_object")
        is_root = root == engine.members.ranks[engine.me]
        pickled = _dump(obj) if is_root else b""
    signature = Signature(Kind.ALLGATHER, _BYTES, root=root, note="called broadcast_object")
    pickles = _gather(engine, signature, name, pickled)
    return obj if is_root else pickle.loads(pickles[engine.members.ranks.index(root)])


def allgather_object(obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set) -> list[Any]:
    """Return every rank's `obj`, in rank order."""
    with Preparing(Kind.ALLGATHER, name, process_set) as engine:
        pickled = _dump(obj)
    signature = Signature(Kind.ALLGATHER, _BYTES, note="called allgather_object")
    return [pickle.loads(part) for part in _gather(engine, signature, name, pickled)]


def _dump(obj: object) -> bytes:
    import cloudpickle  # Takes lambdas and local classes too. Most jobs never need it, so it loads late.

    return bytes(cloudpickle.dumps(obj))


def _gather(engine: Engine, signature: Signature, name: str | None, pickled: bytes) -> list[memoryview]:
    parts: list[memoryview] = []

    def prepare(payloads: Payloads) -> tuple[Addresses, Addresses]:
        ends = list(itertools.accumulate((unpack_counts(payload)[0] for payload in payloads), initial=0))
        joined = memoryview(bytearray(ends[-1]))
        parts.extend(joined[start:end] for start, end in itertools.pairwise(ends))
        return [_native.address_of(pickled)], [_native.address_of(joined)]

    engine.run(Request(signature, name, payload=pack_counts([len(pickled)]), prepare=prepare))
    return parts
