"""A send or a receive, from its call to its end."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from halay._engine.messages.link import pack_dtype, unpack_dtype
from halay._errors import HorovodInternalError, MismatchError
from halay._plan.members import Members
from halay._request import Memory, TensorSpec

if TYPE_CHECKING:
    from halay._timing.recorder import Recorder


class Delivery:
    __slots__ = (
        "began", "count", "culprit", "dtype", "error", "is_done", "is_send", "member", "members", "memory", "on_done",
        "owner", "recorder", "size", "tag",
    )  # fmt: skip

    def __init__(
        self,
        is_send: bool,
        members: Members,
        member: int | None,
        tag: int,
        spec: TensorSpec,
        memory: Memory,
        owner: object,
        on_done: "Callable[[Delivery], None] | None",
    ) -> None:
        if not -(2**63) <= tag < 2**63:
            raise ValueError(f"A tag must fit in 64 bits with a sign, which {tag} does not.")
        self.is_send = is_send
        self.members = members
        # The peer. None while a receive may take any member's message.
        self.member = member
        self.tag = tag
        self.count = count = math.prod(spec.shape)
        self.size = count * spec.itemsize
        self.dtype = pack_dtype(spec.dtype)
        self.memory = memory
        self.owner = owner
        self.on_done = on_done
        self.began = time.monotonic()
        self.is_done = False
        self.error: HorovodInternalError | None = None
        # The member whose fault caused the error.
        self.culprit: int | None = None
        self.recorder: Recorder | None = None

    def __str__(self) -> str:
        peer = "any rank" if self.member is None else f"rank {self.members.ranks[self.member]}"
        return f"{'send to' if self.is_send else 'recv from'} {peer}{f' with tag {self.tag}' if self.tag else ''}"

    def mismatch(self, me: int, count: int, dtype: bytes) -> MismatchError:
        """`count` and `dtype` are the peer's."""
        assert self.member is not None

        def describe(call: str, member: int, count: int, dtype: bytes) -> str:
            return f"{self.members.describe([member])} called {call} with {count} element(s) of {unpack_dtype(dtype)}"

        ours, theirs = (me, self.count, self.dtype), (self.member, count, dtype)
        sender, receiver = (ours, theirs) if self.is_send else (theirs, ours)
        return MismatchError(
            f"{self}: {describe('send', *sender)}, but {describe('recv', *receiver)}. The message was dropped."
        )
