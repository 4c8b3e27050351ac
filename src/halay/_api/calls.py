"""Prepares each kind of collective for a list of tensors of any framework."""

from collections.abc import Iterable
from operator import itemgetter
from types import TracebackType
from typing import Any

from halay._api import signatures
from halay._api.adapter import Adapter, T
from halay._api.handles import Call, Handle
from halay._api.operands import Operands, check_distinct_elements
from halay._engine.engine import Engine
from halay._request import Addresses, Kind, Payloads, Request, Signature, divide_rows, pack_counts, unpack_counts
from halay._runtime.process_sets import ProcessSet, engine_of


class Preparing:
    """Brackets the checks of a call. If they raise here, the other ranks are told, and raise as well."""

    __slots__ = ("_call", "_engine", "_kind", "_name")

    def __init__(self, kind: Kind, name: str | None, process_set: ProcessSet, call: str = "") -> None:
        signatures.check_name(name)
        self._engine = engine_of(process_set)
        self._kind = kind
        self._name = name
        self._call = call

    def __enter__(self) -> Engine:
        return self._engine

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, Exception):
            self._engine.refuse(self._kind, self._name, f"{type(error).__name__}: {error}", self._call)


def allreduce(
    adapter: Adapter[T],
    tensors: Iterable[T],
    in_place: bool,
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
) -> Call[list[T]]:
    with Preparing(Kind.ALLREDUCE, name, process_set) as engine:
        operands = Operands(adapter, tensors, in_place)
        signature = signatures.for_reduction(
            adapter, False, op, float(prescale), float(postscale), operands.forms, devices=operands.devices
        )
        if in_place:
            for source in operands.sources:
                check_distinct_elements(source)
            if len(operands.sources) > 1:
                operands.separate(spec.itemsize for spec in signature.tensors)
        targets = operands.sources if in_place else operands.allocate(shape for _, shape in operands.forms)
    return _call(engine, Request(signature, name, operands.sources, targets), operands, in_place)


def start_allreduce(
    adapter: Adapter[T],
    tensor: T,
    in_place: bool,
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
) -> Handle[T]:
    """Scripts start thousands of these at once, so a plain tensor keeps few objects for the collector to go over."""
    with Preparing(Kind.ALLREDUCE, name, process_set) as engine:
        if is_plain := type(source := adapter.address(tensor, in_place)) is int:
            forms = ((tensor.dtype, tensor.shape),)
            signature = signatures.for_reduction(adapter, False, op, float(prescale), float(postscale), forms)
            output = tensor if in_place else adapter.empty(tensor, tensor.shape)
            target = source if in_place else adapter.address(output)
    if not is_plain:
        call = allreduce(adapter, [tensor], in_place, name, op, prescale, postscale, process_set)
        return call.then(itemgetter(0)).start()
    owner = adapter.hold(tensor) if in_place else (adapter.hold(tensor), output)
    operation = engine.submit(Request(signature, name, (source,), (target,), owner=owner))
    return Handle(operation, engine.poll, engine.wait, lambda: output)


def broadcast(
    adapter: Adapter[T],
    tensors: Iterable[T],
    in_place: bool,
    name: str | None,
    root_rank: int,
    process_set: ProcessSet,
    tensor_names: tuple[str, ...] = (),
) -> Call[list[T]]:
    with Preparing(Kind.BROADCAST, name, process_set) as engine:
        root = signatures.check_root(root_rank, engine.members.ranks)
        is_root = root == engine.members.ranks[engine.me]
        operands = Operands(adapter, tensors, in_place and not is_root)
        signature = signatures.for_broadcast(adapter, root, operands.forms, tensor_names, operands.devices)
        targets: Addresses
        if in_place:
            targets = [None] * len(operands.sources) if is_root else operands.sources
        else:
            targets = operands.allocate(shape for _, shape in operands.forms)
    request = Request(signature, name, operands.sources, targets, owner=operands)
    if in_place and is_root:
        return Call(engine, request, lambda: operands.given, operands.hold)
    return _call(engine, request, operands, in_place)


def reducescatter(
    adapter: Adapter[T],
    tensors: Iterable[T],
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
) -> Call[list[T]]:
    with Preparing(Kind.REDUCESCATTER, name, process_set) as engine:
        operands = Operands(adapter, tensors)
        signature = signatures.for_reduction(
            adapter, True, op, float(prescale), float(postscale), operands.forms, devices=operands.devices
        )
        targets = operands.allocate(
            (divide_rows(shape[0], len(engine.members))[engine.me], *shape[1:]) for _, shape in operands.forms
        )
    return _call(engine, Request(signature, name, operands.sources, targets), operands)


def allgather(
    adapter: Adapter[T], tensors: Iterable[T], name: str | None, process_set: ProcessSet, note: str = ""
) -> Call[tuple[list[T], list[tuple[int, ...]]]]:
    """The result holds the gathered tensors and, for each, the rows that each member gave."""
    with Preparing(Kind.ALLGATHER, name, process_set) as engine:
        operands = Operands(adapter, tensors)
        signature = signatures.for_rows(adapter, Kind.ALLGATHER, operands.forms, note, operands.devices)
    rows: list[tuple[int, ...]] = []

    def prepare(payloads: Payloads) -> tuple[Addresses, Addresses]:
        none = (0,) * len(operands.forms)  # From a member that has joined.
        rows.extend(zip(*(unpack_counts(payload) or none for payload in payloads), strict=True))
        shapes = [(sum(counts), *shape[1:]) for counts, (_, shape) in zip(rows, operands.forms, strict=True)]
        return operands.sources, operands.allocate(shapes)

    request = Request(signature, name, operands.sources, payload=allgather_payload(operands.forms), prepare=prepare)
    return Call(engine, request, lambda: (operands.results(), rows), operands.hold)


def alltoall(
    adapter: Adapter[T], tensor: T, splits: Any, name: str | None, process_set: ProcessSet, note: str = ""
) -> Call[tuple[T, list[int]]]:
    """The result holds the received rows, and how many came from each member."""
    with Preparing(Kind.ALLTOALL, name, process_set) as engine:
        operands = Operands(adapter, [tensor])
        signature = signatures.for_rows(adapter, Kind.ALLTOALL, operands.forms, note, operands.devices)
        sent = signatures.check_splits(splits, operands.forms[0][1][0], len(engine.members))
    return _send_rows(engine, signature, name, operands, sent)


def gather(
    adapter: Adapter[T], tensor: T, root_rank: int, name: str | None, process_set: ProcessSet
) -> Call[tuple[T, list[int]]]:
    """The result is as `alltoall`'s."""
    with Preparing(Kind.ALLTOALL, name, process_set, "gather") as engine:
        operands = Operands(adapter, [tensor])
        signature = _for_rows_with_root(adapter, operands, "gather", root_rank, engine)
    sent = [operands.forms[0][1][0] * (rank == signature.root) for rank in engine.members.ranks]
    return _send_rows(engine, signature, name, operands, sent)


def scatter(
    adapter: Adapter[T], tensor: T, root_rank: int, splits: Any, name: str | None, process_set: ProcessSet
) -> Call[tuple[T, list[int]]]:
    """The result is as `alltoall`'s."""
    with Preparing(Kind.ALLTOALL, name, process_set, "scatter") as engine:
        operands = Operands(adapter, [tensor])
        signature = _for_rows_with_root(adapter, operands, "scatter", root_rank, engine)
        sent = [0] * len(engine.members)
        if signature.root == engine.members.ranks[engine.me]:
            sent = signatures.check_splits(splits, operands.forms[0][1][0], len(sent), "scatter")
    return _send_rows(engine, signature, name, operands, sent)


def reduce(
    adapter: Adapter[T], tensor: T, root_rank: int, op: int, name: str | None, process_set: ProcessSet
) -> Call[list[T]]:
    with Preparing(Kind.ALLREDUCE, name, process_set, "reduce") as engine:
        root = signatures.check_root(root_rank, engine.members.ranks)
        operands = Operands(adapter, [tensor])
        signature = signatures.for_reduction(adapter, False, op, 1.0, 1.0, operands.forms, devices=operands.devices)
        is_root = root == engine.members.ranks[engine.me]
        (target,) = operands.allocate([operands.forms[0][1] if is_root else (0,)])
    signature = signatures.with_root(signature, "reduce", root)
    return _call(engine, Request(signature, name, operands.sources, [target if is_root else None]), operands)


def allgather_payload(forms: Iterable[signatures.Form]) -> bytes:
    return pack_counts([shape[0] for _, shape in forms])


def alltoall_payload(sent: list[int]) -> bytes:
    return pack_counts([min(sent), max(sent)])


def _for_rows_with_root(adapter: Adapter[T], operands: Operands[T], call: str, root: int, engine: Engine) -> Signature:
    signatures.check_has_rows(call, operands.forms[0][1])
    signature = signatures.for_rows(adapter, Kind.ALLTOALL, operands.forms, "", operands.devices)
    return signatures.with_root(signature, call, signatures.check_root(root, engine.members.ranks))


def _send_rows(
    engine: Engine, signature: Signature, name: str | None, operands: Operands[T], sent: list[int]
) -> Call[tuple[T, list[int]]]:
    shape = operands.forms[0][1]
    received: list[int] = []

    def prepare(payloads: Payloads) -> tuple[Addresses, Addresses]:
        received.extend(unpack_counts(theirs)[0] for theirs in payloads)
        return operands.sources, operands.allocate([(sum(received), *shape[1:])])

    request = Request(signature, name, operands.sources, payload=alltoall_payload(sent), prepare=prepare, splits=sent)
    return Call(engine, request, lambda: (operands.results()[0], received), operands.hold)


def _call(engine: Engine, request: Request, operands: Operands[T], in_place: bool = False) -> Call[list[T]]:
    request.owner = operands
    results = operands.results_in_place if in_place else operands.results
    return Call(engine, request, results, operands.hold)
