"""What a rank asks of its peers, as plain data."""

import enum
import hashlib
import json
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

# A pointer to contiguous memory, or (pointer, itemsize, shape, strides in bytes).
Memory: TypeAlias = int | tuple[int, int, tuple[int, ...], tuple[int, ...]]


@dataclass(slots=True, eq=False)
class OnDevice:
    """The address of a tensor that a torch back end can carry. Only a device's transport takes these."""

    # A torch tensor outside autograd.
    tensor: Any
    # Only tells which tensors overlap.
    memory: Memory
    # Where in its device's work the tensor is ready, once its request has been submitted.
    mark: Any = None


# Several contiguous buffers as one: the pointer and the size of each.
Joined: TypeAlias = list[tuple[int, int]]
Address: TypeAlias = Memory | OnDevice
Addresses: TypeAlias = Sequence[Address | None]
# A call's name, or its number among the unnamed calls of its process set.
Label: TypeAlias = int | str
# What each member sent along with a request, such as its row counts. None for one that has joined.
Payloads: TypeAlias = Sequence[bytes | None]

# Stands for a first dimension that may differ between ranks.
ANY_ROWS = -1
# The note of an allgather whose rows are added up afterwards. A joined member adds none, as it does to a dense sum.
SPARSE_ROWS = "the rows of sparse tensors"

# In the order of native/kernels.h.
REDUCIBLE_DTYPES = (
    *("float16", "bfloat16", "float32", "float64"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("bool", "complex32", "complex64", "complex128"),
)
_DTYPE_CODES = {name: code for code, name in enumerate(REDUCIBLE_DTYPES)}
# Bytes, dtype, op, prescale, postscale: `Layout` in native/collectives.h.
LAYOUT = struct.Struct("=QIIdd")


class ReduceOp(enum.IntEnum):
    """The values are Horovod's. Only torch.distributed has the bitwise ones."""

    Average = 0
    Sum = 1
    Adasum = 2
    Min = 3
    Max = 4
    Product = 5
    BitwiseAnd = 6
    BitwiseOr = 7
    BitwiseXor = 8


class Kind(enum.Enum):
    ALLREDUCE = "allreduce"
    ALLGATHER = "allgather"
    BROADCAST = "broadcast"
    ALLTOALL = "alltoall"
    REDUCESCATTER = "reducescatter"
    BARRIER = "barrier"
    JOIN = "join"
    # Moves no data: it only checks that every rank has the same `note`.
    AGREEMENT = "agreement"


class TensorSpec(NamedTuple):
    dtype: str
    itemsize: int
    shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return self.itemsize * math.prod(self.shape[1:])


class Layout(NamedTuple):
    """How a tensor is reduced."""

    dtype: str
    op: ReduceOp
    prescale: float
    postscale: float


@dataclass(frozen=True, slots=True, eq=False)
class Signature:
    """All that must be the same on every rank. It is costly to build and cheap to use, so callers cache it."""

    kind: Kind
    tensors: tuple[TensorSpec, ...] = ()
    op: ReduceOp = ReduceOp.Sum
    prescale: float = 1.0
    postscale: float = 1.0
    root: int | None = None
    # One for each tensor, if they have names.
    names: tuple[str, ...] = ()
    # Anything else, worded to follow "rank 0 has".
    note: str = ""
    # For each tensor, the type of its device, or "" in host memory. Empty if all are in host memory.
    devices: tuple[str, ...] = ()
    # The function that the script called, if `kind` is only how it is carried out. Its arguments may follow in
    # parentheses. Such a call is never fused with another, so it may depend on the one before.
    call: str = ""

    text: str = field(init=False, repr=False)
    digest: bytes = field(init=False, repr=False)
    # The tensors as the native core reads them.
    layouts: bytes = field(init=False, repr=False)

    def __post_init__(self) -> None:
        scales = (self.prescale, self.postscale)
        rest = (self.root, self.names, self.note, self.devices, self.call)
        text = json.dumps([self.kind.value, self.tensors, self.op, *scales, *rest])
        layouts = b"".join(
            LAYOUT.pack(itemsize * abs(math.prod(shape)), _DTYPE_CODES.get(dtype, 0), self.op, *scales)
            for dtype, itemsize, shape in self.tensors
        )
        object.__setattr__(self, "text", text)
        object.__setattr__(self, "digest", hashlib.blake2b(text.encode(), digest_size=16).digest())
        object.__setattr__(self, "layouts", layouts)

    @classmethod
    def parse(cls, text: str) -> "Signature":
        kind, tensors, op, prescale, postscale, root, names, note, devices, call = json.loads(text)
        specs = tuple(TensorSpec(dtype, itemsize, tuple(shape)) for dtype, itemsize, shape in tensors)
        return cls(Kind(kind), specs, ReduceOp(op), prescale, postscale, root, tuple(names), note, tuple(devices), call)

    def layout(self, index: int) -> bytes:
        return self.layouts[index * LAYOUT.size : (index + 1) * LAYOUT.size]


class Handover(Protocol):
    """Keeps a request's work on a device in order with its caller's."""

    def prepare(self, make: Callable[[], tuple[Addresses, Addresses]]) -> tuple[Addresses, Addresses]: ...

    def take_back(self) -> None: ...


@dataclass(slots=True)
class Request:
    """One rank's call. Its payload depends on the kind:

    - allgather: the rows of each tensor; join: the time. See `pack_counts`.
    - alltoall: the least and the most of its `splits`. But `prepare` gets the rows that each member has for this one.
      With `expected`, it is `balance.payload`.
    - allreduce: nothing, or a byte for each tensor. Then a tensor travels only if its byte is odd on some rank.
    """

    signature: Signature
    name: str | None = None
    sources: Addresses = ()
    targets: Addresses = ()
    payload: bytes = b""
    # Gives the sources and targets where they depend on the other ranks' payloads. It may make new tensors on
    # a device, but must not write to those in `sources`.
    prepare: Callable[[Payloads], tuple[Addresses, Addresses]] | None = None
    # Keeps the memory behind the addresses alive.
    owner: object = None
    # In an alltoall, the rows for each member. In a reducescatter too, unless they are divided evenly.
    splits: Sequence[int] = ()
    # Set by the engine, if any tensor is on a device.
    handover: Handover | None = None
    # In an alltoall whose target is given, the rows that it has room for from each member. See `_plan.balance`.
    expected: Sequence[int] = ()
    # Set by the engine, if some member does not expect what another sends. Then nothing has moved.
    misfit: str = ""


def unpack_layouts(layouts: bytes) -> Iterator[tuple[int, Layout]]:
    """Each tensor's size in bytes, and its layout."""
    for size, code, op, prescale, postscale in LAYOUT.iter_unpack(layouts):
        yield size, Layout(REDUCIBLE_DTYPES[code], ReduceOp(op), prescale, postscale)


def device_types(addresses: Addresses) -> tuple[str, ...]:
    """As `Signature.devices`."""
    if OnDevice not in map(type, addresses):
        return ()
    return tuple([address.tensor.device.type if isinstance(address, OnDevice) else "" for address in addresses])


def pack_counts(counts: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(counts)}q", *counts)


def unpack_counts(payload: bytes | None) -> tuple[int, ...]:
    return struct.unpack(f"<{len(payload) // 8}q", payload) if payload else ()


def divide_rows(rows: int, members: int) -> list[int]:
    """Each member's share in a reducescatter. The first ones take the remainder."""
    return [rows // members + (member < rows % members) for member in range(members)]
