"""Waiting on many descriptors, and writing to channels, in one thread that never blocks on any."""

import selectors
from collections.abc import Callable

from halay._launch.channel import Channel


class Multiplexer:
    """The cost of a turn follows the traffic, and not the number of descriptors."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._unflushed: set[Channel] = set()
        self._blocked: dict[int, Channel] = {}  # By descriptor.

    def watch(self, descriptor: int, read: Callable[[], object]) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, read)

    def forget(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)
        self._blocked.pop(descriptor, None)

    def send(self, channel: Channel, data: bytes) -> None:
        channel.send(data)
        self.drain(channel)

    def drain(self, channel: Channel) -> None:
        """Write its backlog, from the next turn on. The channel must be one socket, which is watched."""
        self._unflushed.add(channel)

    def turn(self, seconds: float | None) -> None:
        """Wait for up to `seconds`, call the readers of what has come, and write what fits."""
        for key, events in self._selector.select(0 if self._unflushed else seconds):
            if events & selectors.EVENT_WRITE:
                self._selector.modify(key.fd, selectors.EVENT_READ, key.data)
                self._unflushed.add(self._blocked.pop(key.fd))
            if events & selectors.EVENT_READ:
                key.data()
        while self._unflushed:
            channel = self._unflushed.pop()
            channel.flush()
            if channel.backlog and channel.writing not in self._blocked:
                self._blocked[channel.writing] = channel
                key = self._selector.get_key(channel.writing)
                self._selector.modify(key.fd, selectors.EVENT_READ | selectors.EVENT_WRITE, key.data)
