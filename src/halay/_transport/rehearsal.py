"""Stands in for the ranks that a newcomer has yet to join.

Scripts often run one step before `elastic.run`, to build their optimizer's variables. The others are training by then,
and the first sync replaces the step's result. So such a call acts as if every rank had the newcomer's own data.
"""

import ctypes
from collections.abc import Sequence
from typing import NoReturn

from halay._errors import notice
from halay._request import LAYOUT, Address, Addresses, Label, ReduceOp
from halay._transport import shared_memory
from halay._transport.interface import Cause

ADVICE = "Move the call into the function that elastic.run decorates, or keep its result in the state."


def refuse(call: str) -> NoReturn:
    raise RuntimeError(f"{call}: this worker joins a running job at elastic.run, and has no peers until then. {ADVICE}")


class Rehearsal:
    def __init__(self, size: int) -> None:
        self._size = size
        self._alone = shared_memory.attach_alone()
        self._has_warned = False

    def agree(self, digest: bytes, label: Label, payload: bytes, /) -> list[bytes] | None:
        return self.exchange(payload)

    def exchange(self, post: bytes, /) -> list[bytes]:
        return self._alone.exchange(post) * self._size

    def listen(self) -> bool:
        return self._alone.listen()

    def allreduce(
        self, layouts: bytes, sources: Addresses, targets: Addresses, digest: bytes = b"", label: Label = 0, /
    ) -> bool:
        self._warn("an allreduce")
        scaled = [
            LAYOUT.pack(count, dtype, op, prescale, postscale * (self._size if op == ReduceOp.Sum else 1))
            for count, dtype, op, prescale, postscale in LAYOUT.iter_unpack(layouts)
        ]
        return self._alone.allreduce(b"".join(scaled), sources, targets)

    def broadcast(self, layouts: bytes, sources: Addresses, targets: Addresses, root: int, /) -> object:
        self._warn("a broadcast")
        return self._alone.broadcast(layouts, sources, targets, 0)

    def allgather(self, source: Address | None, target: Address | None, shares: Sequence[int], /) -> object:
        self._warn("an allgather")
        assert isinstance(target, int)  # Bindings allocate it, so it is contiguous.
        self._alone.allgather(source, target, shares[:1])
        for member in range(1, self._size):
            ctypes.memmove(target + member * shares[0], target, shares[0])
        return True

    def reducescatter(self, *arguments: object) -> object:
        refuse("reducescatter")

    def alltoall(self, *arguments: object) -> object:
        refuse("alltoall")

    def late_members(self) -> list[int]:
        return []

    def wake(self) -> None:
        self._alone.wake()

    def fault(self) -> tuple[int, int] | None:
        return self._alone.fault()

    def abort(self, cause: Cause, culprit: int = 0, /) -> None:
        self._alone.abort(cause)

    def close(self) -> None:
        self._alone.close()

    def _warn(self, call: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            notice(
                f"this worker joins a running job at elastic.run, so {call} before that has used only its own data. "
                f"That does no harm to what is in the state. Otherwise: {ADVICE}"
            )
