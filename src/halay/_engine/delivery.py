"""A send or a receive, from its call to its end."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from halay._errors import HorovodInternalError
from halay._plan.members import Members
from halay._request import Memory, TensorSpec
from halay._transport.link import pack_dtype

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
