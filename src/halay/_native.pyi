from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

from halay._request import Address, Label, Memory

_T = TypeVar("_T")

class ChannelFault(Exception):
    """The channel has ended. The arguments are the cause and the member that caused it."""

class Channel:
    """Implements `halay._transport.interface.Transport` on shared memory."""

    def __new__(
        cls, memory: int, member: int, size: int, crowded: bool, on_wait: Callable[[float], None], /
    ) -> Channel: ...
    def agree(self, digest: bytes, label: Label, payload: bytes, /) -> list[bytes] | None: ...
    def exchange(self, post: bytes, /) -> list[bytes]: ...
    def listen(self) -> bool: ...
    def wake(self) -> None: ...
    def allreduce(
        self,
        layouts: bytes,
        sources: Sequence[Address | None],
        targets: Sequence[Address | None],
        digest: bytes = ...,
        label: Label = ...,
        /,
    ) -> bool: ...
    def broadcast(
        self, layouts: bytes, sources: Sequence[Address | None], targets: Sequence[Address | None], root: int, /
    ) -> bool: ...
    def reducescatter(
        self,
        layout: bytes,
        source: Sequence[Address | None],
        target: Sequence[Address | None],
        shares: Sequence[int],
        /,
    ) -> bool: ...
    def allgather(self, source: Address | None, target: Address | None, shares: Sequence[int], /) -> bool: ...
    def alltoall(
        self,
        source: Address | None,
        sent: Sequence[int],
        target: Address | None,
        received: Sequence[int],
        longest: int,
        /,
    ) -> bool: ...
    def late_members(self, steps_ahead: int = 0, /) -> list[int]: ...
    def waited(self) -> float:
        """The seconds spent waiting for peers in rounds that were opened with a digest, and in their data."""

    def shortcuts(self) -> int:
        """How many calls have taken one."""

    def abort(self, cause: int, culprit: int = ..., /) -> None: ...
    def fault(self) -> tuple[int, int] | None: ...
    def close(self) -> None: ...

class Pipe:
    """As in native/pipe.h."""

    def __new__(cls, socket: int, memory: int, is_caller: bool, crowded: bool, /) -> Pipe: ...
    def write(self, head: bytes, body: Memory | None, size: int, done: int, lingers: bool, /) -> int: ...
    def read(self, body: Memory | None, size: int, done: int, lingers: bool, /) -> int: ...
    def read_head(self) -> bytes | None: ...
    def ending(self) -> int:
        """The cause for which the other end has gone, or 0."""

    def stop(self) -> None:
        """From now on, it counts as ended, and reads and writes move nothing."""

# These two are described in native/pipe.h. `counter` is the address of 64 bits.
def spin_on(pipes: tuple[Pipe, ...], counter: int, seen: int, seconds: float, /) -> bool: ...
def sleep_on(pipes: tuple[Pipe, ...], others: list[int], milliseconds: int, listens: bool, /) -> bool: ...
def copy_into(target: Memory, source: int, size: int, /) -> None: ...
def address_of(buffer: object, /) -> int:
    """Where the first element of an object with the buffer protocol lies."""

def prefer_huge_pages(start: int, size: int, /) -> None:
    """Advise the kernel to back this memory with them."""

def glance_at_all(
    readers: Mapping[type, object], tensors: tuple[_T, ...], doubts: tuple[Callable[[_T], object], ...], /
) -> tuple[list[int], bytes] | None:
    """The pointers, and a key that stands for all dtypes and shapes, if all are plain. See native/glance.h."""

def take_shortcut(
    binding: object,
    engine: object,
    process_set: object,
    way: int,
    tensor: _T,
    name: str | None,
    op_or_root: int,
    prescale: float,
    postscale: float,
    /,
) -> _T | None:
    """See native/shortcut.h and `halay._api.shortcuts`."""

def combine(layout: bytes, sources: list[int], target: int, divisor: int, /) -> None:
    """Reduce contiguous buffers in their order, apply the postscale and divide. The target may be a source."""

def kernels() -> str:
    """The vector level in use: avx512, avx2, sse2 or neon."""

def select_kernels(name: str | None, /) -> bool:
    """Use the named level, or the best for None. False if this processor lacks it."""

# These three are described in native/pulse.h.
def serve_pulse(socket: int, is_listener: bool, /) -> None: ...
def set_pulse_rank(rank: int, /) -> None: ...
def dump_stacks_with(install: Callable[[int, int], None], signal: int, file: int, /) -> None:
    """Keep the handler that `install(signal, file)` sets, and leave the signal as it was."""

# The calls below serve compiled graphs. Operands are (forms, pointers), as in native/graphs.h.
_Operands: TypeAlias = tuple[bytes, list[int]]
_Status: TypeAlias = tuple[int, str] | None

def close_graphs() -> None:
    """At exit: wait for the ops that are inside Python, and fail all later ones without it."""

def tensorflow_register(
    library: str,
    blocking_op: str,
    asynchronous_op: str,
    on_compute: Callable[[tuple[bytes, _Operands], int, int, int, int], _Status],
    /,
) -> None:
    """`on_compute` gets the instruction and inputs, the context, `done` (0 if it blocks), a loop and an iteration."""

def tensorflow_allocate(context: int, first: int, forms: bytes, reuses_inputs: bool, /) -> list[int]: ...
def tensorflow_finish(context: int, done: int, status: _Status, /) -> None: ...
def xla_handler(on_execute: Callable[[bytes, _Operands, _Operands], _Status], /) -> object:
    """A capsule with the handler. `on_execute` gets the instruction, the operands and the results."""

def xla_register(library: str, target: str, /) -> None: ...
