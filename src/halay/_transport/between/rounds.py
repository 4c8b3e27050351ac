"""A round across hosts: one inside each host, one between their leaders, and the leaders' word on how that went."""

import hashlib
from collections.abc import Callable

from halay._request import Label
from halay._transport.between import posts
from halay._transport.between.alarms import Alarms
from halay._transport.between.host import Host, Phase
from halay._transport.between.tree import TICKET_BYTES, Tree


def ticket_for(kind: bytes, digest: bytes = b"", label: Label = 0) -> bytes:
    return hashlib.blake2b(kind + digest + ascii(label).encode(), digest_size=TICKET_BYTES).digest()


_FULL_POSTS = ticket_for(b"full")


class HostRounds:
    """Only a leader has a tree and alarms."""

    tree: Tree
    alarms: Alarms

    def __init__(self, host: Host) -> None:
        self._host = host

    def agree(self, digest: bytes, label: Label, payload: bytes) -> list[bytes] | None:
        host = self._host
        host.phase = Phase.OPENING
        payloads = host.channel.agree(digest, label, payload)
        if payloads is None:
            return None
        host.phase = Phase.RUNNING
        table = self.cross(ticket_for(b"post", digest, label), self._encode(payloads), posts.merge)
        return None if table is None else posts.decode(table, host.order)

    def exchange(self, post: bytes) -> list[bytes]:
        host = self._host
        host.phase = Phase.OPENING
        own = self._encode(host.channel.exchange(post))
        host.phase = Phase.RUNNING
        table = self._insist(own) if host.is_leader else b""
        return posts.decode(host.announce(table), host.order)

    def exchange_between_leaders(self, post: bytes) -> list[bytes]:
        return posts.decode(self._insist(posts.encode([post], self._host.number)), range(len(self._host.sizes)))

    def listen(self) -> bool:
        host = self._host
        host.phase = Phase.LISTENING
        if host.is_leader:
            host.raise_any_fault()
            if self.tree.is_round_open():
                return True
            self.alarms.wake_on([edge.connection for edge in self.tree.edges])
        return host.channel.listen()

    def cross(
        self,
        ticket: bytes,
        post: bytes,
        merge: Callable[[list[bytes]], bytes],
        conclude: Callable[[bytes], bytes] = bytes,
    ) -> bytes | None:
        """`Tree.round` for every member of this host. An answer is never empty."""
        answer = self.tree.round(ticket, post, merge, conclude) if self._host.is_leader else None
        return self._host.announce(answer or b"") or None

    def _encode(self, own: list[bytes]) -> bytes:
        return posts.encode(own, self._host.starts[self._host.number]) if self._host.is_leader else b""

    def _insist(self, table: bytes) -> bytes:
        # A host whose members tried the direct path has made the round void, and now posts in full too.
        while (answer := self.tree.round(_FULL_POSTS, table, posts.merge)) is None:
            pass
        return answer
