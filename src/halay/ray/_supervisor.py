"""The actor at which the ranks meet, and which follows each call that all workers make.

It holds no handle to a worker, so Ray ends them all when their executor is dropped. Of a death it learns from the
call's *receipts*: a second, small result of each worker, which fails when the first does.
"""

import asyncio
import collections
import contextlib
import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ray.exceptions import RayTaskError, TaskCancelledError

from halay._control.hub import Hub
from halay._control.messages import Message

# A rank tells its peers that it is leaving before its own error is known, as in `finally: hvd.shutdown()`.
_CAUSE_SECONDS = 5.0


class Renewal(enum.Enum):
    """What every worker does before a call, given how the last one ended."""

    NONE = enum.auto()
    SHUTDOWN = enum.auto()
    SHUTDOWN_AND_INIT = enum.auto()


class Cause(NamedTuple):
    rank: int
    text: str


@dataclass
class _Call:
    # By each rank that is through with the call: whether it was in a session of all the workers.
    ended: dict[int, bool] = field(default_factory=dict)
    raised: list[int] = field(default_factory=list)
    cause: Cause | None = None
    is_judged: asyncio.Event = field(default_factory=asyncio.Event)  # There is a cause, or there will be none.
    is_over: asyncio.Event = field(default_factory=asyncio.Event)
    followers: list["asyncio.Task[None]"] = field(default_factory=list)


class Supervisor:
    """Its methods run on one event loop, in any order."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._hub = Hub(size, self._answer)
        self._calls: dict[int, _Call] = collections.defaultdict(_Call)
        self._seats: dict[int, asyncio.Future[Message]] = {}
        self._missing = ""

    async def seat(self, rank: int, among: Sequence[int], card: Message) -> Message:
        seat: asyncio.Future[Message] = asyncio.get_running_loop().create_future()
        self._seats[rank] = seat
        self._hub.receive(rank, {"card": card, "among": among})
        return await seat

    async def name_missing(self, rank: int) -> str:
        self._missing = ""
        self._hub.receive(rank, {"who": True})
        return self._missing

    async def leave(self, rank: int) -> None:
        self._hub.receive(rank, {"left": True})

    async def report(self, number: int, rank: int, was_in_session: bool, own_error: str | None) -> Cause | None:
        """A rank has raised. One that has only lost a peer has no `own_error`, and is told the cause."""
        call = self._calls[number]
        call.raised.append(rank)
        self._hub.rank_exited(rank, "raised an error")
        self._note_end(call, rank, was_in_session, own_error)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(call.is_judged.wait(), _CAUSE_SECONDS)
        call.is_judged.set()
        return call.cause

    async def follow(self, number: int, receipts: list[Any]) -> int | None:
        """The rank whose failure caused any others, as soon as that is known. None if the call has succeeded."""
        call = self._calls[number]
        call.followers = [asyncio.create_task(self._follow(call, *each)) for each in enumerate(receipts)]
        asyncio.gather(*call.followers).add_done_callback(lambda _: call.is_over.set())
        await call.is_judged.wait()
        return call.cause.rank if call.cause else next(iter(call.raised), None)

    async def settle(self, number: int) -> Renewal:
        """The next call waits for this, or its collectives could pair with those of a call that has failed."""
        call = self._calls[number]
        await call.is_over.wait()
        del self._calls[number]
        if call.raised or call.cause:
            for rank in list(self._seats):  # A thread of a worker's may still wait in init().
                await self.leave(rank)
            self._hub = Hub(self._size, self._answer)  # The dead fail the next call too, and so are noted again.
        if not call.raised:
            return Renewal.NONE
        return Renewal.SHUTDOWN_AND_INIT if all(call.ended.values()) else Renewal.SHUTDOWN

    async def _follow(self, call: _Call, rank: int, receipt: Any) -> None:
        # Not `await receipt`, which would raise the user's error here, whatever kind that is.
        outcome = asyncio.wrap_future(receipt.future())
        await asyncio.wait([outcome])
        error = outcome.exception()
        if error is not None and not isinstance(error, RayTaskError):  # A kill for memory is no RayActorError.
            self._hub.rank_exited(rank, "was cancelled" if isinstance(error, TaskCancelledError) else "died")
        if rank not in call.ended:
            self._note_end(call, rank, error is None and outcome.result(), None if error is None else str(error))

    def _note_end(self, call: _Call, rank: int, was_in_session: bool, own_error: str | None) -> None:
        call.ended[rank] = was_in_session
        if own_error is not None and call.cause is None:
            call.cause = Cause(rank, own_error)
        if call.cause or len(call.ended) == self._size:
            call.is_judged.set()

    def _answer(self, rank: int, message: Message) -> None:
        if "missing" in message:
            self._missing = message["missing"]
        elif seat := self._seats.pop(rank, None):
            seat.set_result(message)
