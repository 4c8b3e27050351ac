"""The switchboard's link to the agent of one host, however that was reached."""

import abc
import enum
import socket
from collections.abc import Sequence

from halay._launch.blame import Failure
from halay._launch.channel import Channel
from halay._launch.job import Destination
from halay._launch.link import Frame, FrameReader

SLOW_HOST = "A file system may hang there, or the host may have gone down."


class Phase(enum.IntEnum):
    CALLING = enum.auto()
    CHECKING = enum.auto()  # The agent has greeted us.
    READY = enum.auto()
    RUNNING = enum.auto()  # All its ranks have started.


class HostError(Exception):
    """A host cannot go on."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.text)
        self.failure = failure


class Connection(abc.ABC):
    command: Sequence[str] = ()  # That of its client process, if it has one.

    def __init__(self, destination: Destination, link: socket.socket) -> None:
        self.destination = destination
        self.phase = Phase.CALLING
        self.silence = 0.0
        self.unacknowledged = 0  # Bytes of output.
        self.channel = Channel(link.fileno(), link.fileno())
        self._socket = link
        self._reader = FrameReader()

    @property
    def has_exited(self) -> bool:
        """Whether its client has."""
        return False

    def read(self) -> list[Frame]:
        data = self.channel.read()
        try:
            if self.phase is Phase.CALLING:
                data = self._after_greeting(data)
            if data:
                self.silence = 0.0
            return self._reader.feed(data)
        except ValueError:
            advice = "Something that the login shell starts there may be writing to it: check its start-up files."
            raise HostError(Failure(1, f"the connection to {self.destination.name} is garbled. {advice}")) from None

    def hang_up(self) -> None:
        """The agent takes this as the order to end what is left."""
        self.channel.abandon()
        self._socket.close()

    def cut_off(self) -> None:  # noqa: B027
        """End a client that has nobody to take leave of."""

    def close(self) -> None:  # noqa: B027
        """Once it is hung up, and the client has exited."""

    @abc.abstractmethod
    def explain_end(self) -> Failure:
        """Why the connection has closed before the agent's last word."""

    @abc.abstractmethod
    def explain_silence(self, seconds: float) -> Failure: ...

    @abc.abstractmethod
    def explain_delay(self) -> str:
        """What may keep the host from getting ready."""

    @abc.abstractmethod
    def _after_greeting(self, data: bytes) -> bytes:
        """Go on to the next phase once the agent has greeted us. Returns the bytes that follow the greeting."""
