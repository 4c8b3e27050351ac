"""Moves messages and their answers over the links. It never waits, and its user holds a lock.

The receiver answers each message when it has taken it, which ends the send. A message that no receive wants yet stays
in its link, unless something could then wait for ever. In that case it is *held*: copied, and answered.
"""

import time
from array import array
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from halay import _native
from halay._engine.messages.delivery import Delivery
from halay._engine.messages.link import HEAD, Link, say_goodbye
from halay._engine.messages.unmatched import Held, Unmatched
from halay._errors import HorovodInternalError
from halay._plan.members import Members
from halay._transport.interface import ORDERLY, Cause

# The answers to so many fit into a ring, so a receiver need not wait for the sender to read them.
_MOST_UNANSWERED = 128
# A send that is blocked for this long may be part of a longer chain of waits. Its member then takes whatever comes,
# until it holds this much.
_LONG_SECONDS, _SPARE_BYTES = 0.05, 64 * 2**20


class _Outbox:
    def __init__(self, link: Link | None) -> None:
        self.link = link
        self.unsent: deque[tuple[bytes, Delivery]] = deque()  # With their heads.
        self.written = 0  # Of the first of those.
        self.unanswered: deque[Delivery] = deque()
        self.answers = 0
        self.goodbye = 0


class _Inbox:
    def __init__(self, link: Link) -> None:
        self.link = link
        # The first message's head, what takes the message if that is decided, and how much of it has been read.
        self.head: tuple[int, int, bytes, int, int] | None = None
        self.taker: Delivery | np.ndarray | None = None
        self.read = 0
        self.taken_at = 0  # In nanoseconds, and only for a receive that is recorded.
        # An answer that the link had no room for, how much of it is written, and what is to follow it.
        self.owed: tuple[bytes, int, Callable[[], None]] | None = None
        self.answers = 0
        self.goodbye = 0


class Mailroom:
    def __init__(self, members: Members, me: int, dial: Callable[[int], Link | None]) -> None:
        self._members, self._me, self._dial = members, me, dial
        self._outboxes: dict[int, _Outbox] = {}
        self._inboxes: tuple[_Inbox, ...] = ()
        self.unmatched = Unmatched(self._serve_last)
        self.links: list[Link] = []
        self.pipes: tuple[_native.Pipe, ...] = ()
        # Oldest first.
        self.pending: dict[Delivery, None] = {}
        # The sends that a thread waits for. See `_must_hold` for the values.
        self.blocking: dict[Delivery, dict[int, int]] = {}
        # The members that have left, and why.
        self.gone: dict[int, Cause] = {}
        # Finished deliveries that have an `on_done`. Any thread may take them out.
        self.to_call_back: deque[Delivery] = deque()
        # Its one number grows with all that a waiting thread could not see in the pipes.
        self.changes = array("Q", [0])
        # How many bodies the last `pump` left half done.
        self.under_way = 0

    def send(self, send: Delivery) -> None:
        assert send.member is not None
        if outbox := self._outboxes.get(send.member) or self.watch(send.member):
            outbox.unsent.append((HEAD.pack(send.count, send.size, send.dtype, send.tag, outbox.answers), send))
            self._push(outbox, False)

    def receive(self, receive: Delivery) -> None:
        if held := self.unmatched.post(receive):
            self._hand_over(held, receive)
        else:
            self.pump(False)

    def watch(self, member: int) -> _Outbox | None:
        """Make sure of a link to the member, whose end would say that it has left."""
        if member not in self._outboxes and member not in self.gone:
            self._outboxes[member] = _Outbox(None)
            if link := self._dial(member):
                self.attach(link)
        return self._outboxes.get(member)

    def attach(self, link: Link) -> None:
        if link.is_outgoing:
            self._outboxes[link.member].link = link
        else:
            self._inboxes += (_Inbox(link),)
        self._set_links([*self.links, link])

    def pump(self, may_linger: bool = True) -> None:
        """Move what can be moved now."""
        # To linger over one body would hold up the others, and the peer may be doing the same.
        lingers, self.under_way = may_linger and self.under_way < 2, 0
        for outbox in self._outboxes.values():
            if outbox.unsent or outbox.unanswered:
                self._push(outbox, lingers)
        for inbox in self._inboxes:
            self._pull(inbox, lingers)

    def detach(self, link: Link) -> None:
        """For a link whose other end has gone. What came before that still counts."""
        box: _Inbox | _Outbox
        if link.is_outgoing:
            box = self._outboxes.pop(link.member)
            self._hear(box, link.pipe, to_the_end=True)
        else:
            box = next(inbox for inbox in self._inboxes if inbox.link is link)
            before = None
            while before != (before := (box.answers, box.read)):
                self._pull(box, False, to_the_end=True)
            self._inboxes = tuple(inbox for inbox in self._inboxes if inbox is not box)
        cause = Cause(box.goodbye or link.pipe.ending())
        if cause is Cause.DIED and not (link.is_local or link.is_outgoing):
            self.watch(link.member)  # A sender cannot say goodbye in the middle of a body.
        elif cause is not Cause.DIED or link.member not in self.gone:
            self.gone[link.member] = cause
        self._set_links([each for each in self.links if each is not link])
        link.close()

    def note_refusal(self, member: int, cause: Cause) -> None:
        del self._outboxes[member]
        self.gone.setdefault(member, cause)

    def find_lost_peer(self, delivery: Delivery) -> int | None:
        """A member that has left, without which the delivery cannot end."""
        if delivery.is_send:  # The answer may still be on its way when the other link ends.
            return None if delivery.member in self._outboxes else delivery.member
        lost = self.gone.keys() - {inbox.link.member for inbox in self._inboxes}
        if delivery.member is not None:
            return delivery.member if delivery.member in lost else None
        if died := [member for member in lost if self.gone[member] not in ORDERLY]:
            return min(died)
        is_own_sender = any(each.is_send and each.member == self._me for each in self.pending)
        return next(reversed(self.gone)) if len(lost) == len(self._members) - 1 and not is_own_sender else None

    def awaited(self, delivery: Delivery) -> list[int]:
        """The members that could end it."""
        if delivery.member is not None:
            return [delivery.member]
        others = (member for member in range(len(self._members)) if member != self._me)
        return [member for member in others if member not in self.gone] or [self._me]

    def finish(self, delivery: Delivery, error: HorovodInternalError | None = None, nanoseconds: int = 0) -> None:
        """`nanoseconds` is how long the receiver took to read the body, if it has measured that."""
        if not delivery.is_done:
            if delivery.recorder is not None:
                delivery.recorder.end(delivery, error, None if error else nanoseconds / 1e9)
            delivery.error, delivery.owner = error, None
            delivery.is_done = True
            self.pending.pop(delivery, None)
            self.changes[0] += 1
            if delivery.on_done is not None:
                self.to_call_back.append(delivery)

    def fail(self, delivery: Delivery, error: HorovodInternalError, culprit: int) -> None:
        """Only if no link is moving it any more."""
        self.unmatched.withdraw(delivery)
        delivery.culprit = culprit
        self.finish(delivery, error)

    def close(self, cause: Cause) -> None:
        owing = [inbox.link for inbox in self._inboxes if inbox.owed]
        for link in self.links:
            is_in_a_frame = self._outboxes[link.member].written if link.is_outgoing else link in owing
            if link.is_local or not is_in_a_frame:
                say_goodbye(link.connection, link.is_local, cause)
            link.close()
        self._outboxes, self._inboxes = {}, ()
        self.unmatched.drop_held()
        self._set_links([])

    def _set_links(self, links: list[Link]) -> None:
        self.links, self.pipes = links, tuple(link.pipe for link in links)
        self.changes[0] += 1

    def _push(self, outbox: _Outbox, lingers: bool) -> None:
        if outbox.link is None:
            return
        pipe, unsent, unanswered = outbox.link.pipe, outbox.unsent, outbox.unanswered
        while True:
            while unsent and len(unanswered) < _MOST_UNANSWERED:
                head, send = unsent[0]
                outbox.written = pipe.write(head, send.memory, send.size, outbox.written, lingers)
                if outbox.written < send.size + HEAD.size:
                    self.under_way += 1
                    self._hear(outbox, pipe)
                    return
                outbox.written = 0
                unanswered.append(unsent.popleft()[1])
            self._hear(outbox, pipe)
            if not unsent or len(unanswered) == _MOST_UNANSWERED:
                return

    def _hear(self, outbox: _Outbox, pipe: _native.Pipe, to_the_end: bool = False) -> None:
        while (outbox.unanswered or to_the_end) and (head := pipe.read_head()):
            count, _, dtype, nanoseconds, _ = HEAD.unpack(head)
            if count < 0:
                outbox.goodbye = -count
                return
            outbox.answers += 1
            send = outbox.unanswered.popleft()
            fits = count == send.count and dtype == send.dtype
            self.finish(send, None if fits else send.mismatch(self._me, count, dtype), nanoseconds)

    def _pull(self, inbox: _Inbox, lingers: bool, to_the_end: bool = False) -> None:
        pipe, member = inbox.link.pipe, inbox.link.member
        if inbox.owed:
            self._write_answer(inbox, *inbox.owed)
        while not inbox.owed:
            if inbox.head is None:
                if not (head := pipe.read_head()):
                    return
                inbox.head = HEAD.unpack(head)
            count, size, dtype, tag, answers_seen = inbox.head
            if count < 0:
                inbox.goodbye = -count
                return
            if (taker := inbox.taker) is None:
                if (taker := self.unmatched.claim(member, tag)) is None:
                    # The sends of a member that has gone have failed. Only its goodbye matters, which lies behind.
                    if not to_the_end and not self._must_hold(inbox, answers_seen):
                        return
                    taker = np.empty(size, np.uint8)
                elif taker.recorder is not None:
                    inbox.taken_at = time.monotonic_ns()
                inbox.taker = taker
            if isinstance(taker, Delivery):
                fits = count == taker.count and dtype == taker.dtype and size == taker.size
                inbox.read = pipe.read(taker.memory if fits else None, size, inbox.read, lingers)
            else:
                inbox.read = pipe.read(_native.address_of(taker), size, inbox.read, lingers)
            if inbox.read < size:
                self.under_way += 1
                return
            inbox.head, inbox.taker, inbox.read = None, None, 0
            if isinstance(taker, Delivery):
                error = None if fits else taker.mismatch(self._me, count, dtype)
                took = 0 if taker.recorder is None else time.monotonic_ns() - inbox.taken_at
                self._answer(inbox, taker.count, taker.dtype, partial(self.finish, taker, error, took), took)
            else:
                held = Held(member, count, dtype, taker)
                if receive := self.unmatched.claim(member, tag):  # It was posted meanwhile.
                    self._answer(inbox, receive.count, receive.dtype, partial(self._hand_over, held, receive))
                else:
                    self._answer(inbox, count, dtype, partial(self._hold, held, tag))

    def _answer(self, inbox: _Inbox, count: int, dtype: bytes, then: Callable[[], None], nanoseconds: int = 0) -> None:
        """A receive ends only after its answer is written, so that the receiver may exit at once."""
        inbox.answers += 1
        self._write_answer(inbox, HEAD.pack(count, 0, dtype, nanoseconds, 0), 0, then)

    def _write_answer(self, inbox: _Inbox, head: bytes, written: int, then: Callable[[], None]) -> None:
        written = inbox.link.pipe.write(head, None, 0, written, False)
        if written < HEAD.size and not inbox.link.pipe.ending():
            inbox.owed = (head, written, then)
        else:
            inbox.owed = None
            then()

    def _hold(self, held: Held, tag: int) -> None:
        if receive := self.unmatched.claim(held.member, tag):  # It was posted while the answer waited.
            self._hand_over(held, receive)
        else:
            self.unmatched.hold(held, tag)

    def _serve_last(self, member: int) -> None:
        """After a receive from any member has taken this one's message, so that it cannot shut the others out."""
        self._inboxes = tuple(sorted(self._inboxes, key=lambda inbox: inbox.link.member == member))

    def _must_hold(self, inbox: _Inbox, answers_seen: int) -> bool:
        member = inbox.link.member
        if self.unmatched.expects(member):
            return True  # Its message may lie behind this one.
        for send, limits in list(self.blocking.items()):
            # If the answer came before this message, that thread is about to go on, most likely to receive it.
            if (outbox := self._outboxes.get(send.member or 0)) and outbox.link:
                self._hear(outbox, outbox.link.pipe)
            if send.is_done:
                continue
            # In a cycle of blocked sends, the last to begin frees its predecessor by taking what that had sent by then.
            # To take what is sent in return for those answers would let a quick sender fill the memory.
            if answers_seen <= limits.setdefault(member, inbox.answers):
                return True
            if self.unmatched.held_bytes < _SPARE_BYTES and time.monotonic() - send.began > _LONG_SECONDS:
                return True
        return False

    def _hand_over(self, held: Held, receive: Delivery) -> None:
        receive.member = held.member
        if (held.elements, held.dtype, len(held.data)) != (receive.count, receive.dtype, receive.size):
            self.finish(receive, receive.mismatch(self._me, held.elements, held.dtype))
        elif not receive.is_done:
            _native.copy_into(receive.memory, _native.address_of(held.data), receive.size)
            self.finish(receive)
