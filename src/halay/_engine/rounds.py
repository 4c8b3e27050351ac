"""The general path: posts this member's requests, matches them with the others', and runs the plan."""

import itertools
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from halay._engine.execute import Agreed, Executor
from halay._engine.launch_order import launch_order
from halay._engine.operation import Operation
from halay._errors import HorovodInternalError, MismatchError
from halay._plan.matcher import Matcher, Verdict
from halay._plan.members import Members
from halay._plan.posts import Key, decode_post, encode_post
from halay._transport.interface import Transport

if TYPE_CHECKING:
    from halay._timing.recorder import Recorder


class Rounds:
    """Any thread may `add` and `call_back`. Only the thread that drives the process set calls the rest."""

    def __init__(self, transport: Transport, executor: Executor, members: Members, me: int) -> None:
        self._transport = transport
        self._executor = executor
        self._me = me
        self._matcher = Matcher(members)
        self._queued: deque[Operation] = deque()
        self._posted: dict[Key, list[Operation]] = {}
        self._to_call_back: deque[tuple[Callable[[Operation], None], Operation]] = deque()
        # The labels of unnamed calls.
        self.numbers = itertools.count(1)
        # Every unfinished operation, oldest first.
        self.unfinished: dict[Operation, None] = {}

    def add(self, operation: Operation) -> None:
        self.unfinished[operation] = None
        self._queued.append(operation)
        self._transport.wake()

    def run_one(self, find_recorder: "Callable[[], Recorder | None]") -> None:
        """Take part in one round, and run what it matches."""
        # Only new requests open a round. Without any, wait for a peer's and answer with an empty post.
        if not self._queued and not self._transport.listen():
            return
        new = [self._queued.popleft() for _ in range(len(self._queued))]
        for operation in new:
            self._posted.setdefault(operation.announcement.key, []).append(operation)
        announcements = [operation.announcement for operation in new]
        own_post = encode_post(announcements)
        posts = self._transport.exchange(own_post)
        decoded = {post: announcements if post == own_post else decode_post(post) for post in set(posts)}

        if (recorder := find_recorder()) is not None:
            recorder.mark_round()
        decided, agreed = [], []
        for match in self._matcher.advance([decoded[post] for post in posts]):
            request = None
            if match.next_number is not None:
                self.numbers = itertools.count(match.next_number)
            if match.payloads[self._me] is not None:
                operation = self._claim(match.key)
                decided.append((operation, match))
                request = operation.request
            if match.verdict is Verdict.RUN:
                agreed.append(Agreed(match.signature, match.payloads, request))
        if recorder is not None and agreed:
            recorder.move(agreed, self._executor.run_all, agreed)
        else:
            self._executor.run_all(agreed)
        for operation, match in decided:
            operation.finish(
                match.payloads if match.verdict is Verdict.RUN else None,
                MismatchError(match.error) if match.verdict is Verdict.MISMATCH else None,
            )
            self._retire(operation)

    def fail_all(self, make_error: Callable[[str], HorovodInternalError], culprit: int | None = None) -> None:
        for operation in list(self.unfinished):
            operation.culprit = culprit
            operation.finish(error=make_error(str(operation)))
            self._retire(operation)
        self._queued.clear()
        self._posted.clear()

    def call_back(self) -> None:
        while True:
            try:
                on_done, operation = self._to_call_back.popleft()
            except IndexError:
                return
            on_done(operation)

    def missing(self, operation: Operation) -> list[int]:
        return [member for member in self._matcher.missing(operation.announcement.key) if member != self._me]

    def _retire(self, operation: Operation) -> None:
        del self.unfinished[operation]
        if operation.turn is not None:
            launch_order.leave(operation.turn)
            operation.turn = None  # It refers to the operation, and a cycle would keep the tensors alive.
        if operation.on_done is not None:
            self._to_call_back.append((operation.on_done, operation))

    def _claim(self, key: Key) -> Operation:
        operation = self._posted[key].pop(0)
        if not self._posted[key]:
            del self._posted[key]
        return operation
