"""What a call carries, in the words of the timeline and the summary."""

import functools
import json
import math
from collections.abc import Iterator, Mapping, Sequence

from halay._plan.fusion import travelling_tensors
from halay._request import ANY_ROWS, Kind, Payloads, ReduceOp, Request, Signature, TensorSpec, unpack_counts

_CACHED = 4096
_LISTED_TENSORS = 4
_NAME_CHARACTERS = 120


class Contents:
    """Equal calls share one, so that it is cheap to compare and worded only once."""

    def __init__(self, kind: str, function: str, specs: Sequence[TensorSpec], sizes: Sequence[int]) -> None:
        self.kind = kind
        self.function = function  # What the script called.
        self.specs, self.sizes, self.size = specs, sizes, sum(sizes)
        self.names: Sequence[str] = ()
        self.details: dict[str, object] = {}

    @functools.cached_property
    def arguments(self) -> str:
        """As members of a JSON object."""
        facts = {"kind": self.kind, "bytes": self.size, **self.details}
        if self.specs:
            facts["dtype"] = ", ".join(dict.fromkeys(spec.dtype for spec in self.specs))
            facts["shape"] = _list_some([_shape(spec) for spec in self.specs[:_LISTED_TENSORS]], len(self.specs))
        if len(self.specs) > 1:
            facts["tensors"] = len(self.specs)
        if self.names:
            facts["names"] = _list_some(self.names[:_LISTED_TENSORS], len(self.names))
        return json.dumps(facts, separators=(",", ":"), ensure_ascii=False)[1:-1]

    def parts(self, name: str | None) -> Iterator[tuple[str, int]]:
        """A title and the bytes for each named tensor, or else for the call as a whole."""
        if self.names and self.size:
            for own, size in zip(self.names, self.sizes, strict=True):
                yield f"{self.function} {shorten(own)}", size
        elif name is not None:
            yield (
                (shorten(name) if self.kind == Kind.AGREEMENT.value else f"{self.function} {shorten(name)}"),
                self.size,
            )
        elif self.specs:
            more = f" and {len(self.specs) - 1} more" * (len(self.specs) > 1)
            yield f"{self.function} {self.specs[0].dtype} {_shape(self.specs[0])}{more}", self.size
        else:
            yield self.function, 0


def of_request(request: Request) -> Contents:
    kind = request.signature.kind
    if kind is Kind.ALLGATHER:
        return _of_signature(request.signature, unpack_counts(request.payload))
    return _of_signature(request.signature, (sum(request.splits),) if kind is Kind.ALLTOALL else ())


@functools.lru_cache(_CACHED)
def of_message(is_send: bool, spec: TensorSpec, peer: int | None, tag: int) -> Contents:
    kind = "send" if is_send else "recv"
    contents = Contents(kind, kind, [spec], [math.prod(spec.shape) * spec.itemsize])
    contents.details = {"peer": "any" if peer is None else peer, "tag": tag}
    return contents


def of_packed(whole: Contents, shapes: Mapping[str, tuple[int, ...]]) -> Contents:
    """The tensors of which the single one of `whole` is made."""
    specs = [whole.specs[0]._replace(shape=shape) for shape in shapes.values()]
    contents = Contents(whole.kind, whole.function, specs, [math.prod(spec.shape) * spec.itemsize for spec in specs])
    contents.names, contents.details = list(shapes), whole.details
    return contents


def travelling(contents: Contents, payloads: Payloads) -> Contents:
    """An allreduce leaves out the gradients that no rank has, or that have gone ahead."""
    chosen = travelling_tensors(payloads) if contents.kind == Kind.ALLREDUCE.value else None
    return contents if chosen is None else _only(contents, tuple(chosen))


def shorten(name: str) -> str:
    half = _NAME_CHARACTERS // 2
    name = name if len(name) <= _NAME_CHARACTERS else f"{name[:half]}...{name[-half:]}"
    return name if name.isprintable() else "".join(each if each.isprintable() else "?" for each in name)


@functools.lru_cache(_CACHED)
def _of_signature(signature: Signature, rows: tuple[int, ...]) -> Contents:
    counts = [math.prod(spec.shape) for spec in signature.tensors]
    for index, (spec, own) in enumerate(zip(signature.tensors, rows, strict=False)):
        counts[index] = own * math.prod(spec.shape[1:])
    sizes = [abs(count) * spec.itemsize for count, spec in zip(counts, signature.tensors, strict=True)]
    kind = signature.kind
    contents = Contents(kind.value, signature.call.partition("(")[0] or kind.value, signature.tensors, sizes)
    contents.names = signature.names if len(signature.names) == len(sizes) else ()
    if kind in (Kind.ALLREDUCE, Kind.REDUCESCATTER):
        contents.details["op"] = ReduceOp(signature.op).name
    if signature.root is not None:
        contents.details["root"] = signature.root
    if rows:
        contents.details["rows"] = _list_some([str(count) for count in rows[:_LISTED_TENSORS]], len(rows))
    return contents


@functools.lru_cache(64)
def _only(whole: Contents, chosen: tuple[int, ...]) -> Contents:
    contents = Contents(whole.kind, whole.function, [whole.specs[i] for i in chosen], [whole.sizes[i] for i in chosen])
    contents.names = [whole.names[index] for index in chosen] if whole.names else ()
    return contents


def _shape(spec: TensorSpec) -> str:
    return f"[{', '.join('*' if length == ANY_ROWS else str(length) for length in spec.shape)}]"


def _list_some(first: Sequence[str], count: int) -> str:
    return ", ".join(map(shorten, first)) + f" and {count - len(first)} more" * (count > len(first))
