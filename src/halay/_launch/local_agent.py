"""The launcher's handle on the agent of its own host, or on the switchboard that stands for the agents of many."""

import contextlib
import os
import socket
from collections.abc import Collection, Iterator

from halay._launch import agent_process
from halay._launch.blame import describe_status
from halay._launch.job import LaunchError
from halay._launch.link import CHUNK_BYTES, Frame, FrameReader
from halay._launch.processes import job_processes, kill_all, marked_orphans

_JOB_VARIABLE = "HALAY_JOB"


class LocalAgent:
    def __init__(self, module: str, keep: Collection[int] = ()) -> None:
        """`module` is the one below `halay._launch` whose `main` the process runs. It inherits `keep`."""
        self._job_id = os.urandom(8).hex()
        self.environment = {_JOB_VARIABLE: self._job_id}
        try:
            self._link, self._process = agent_process.start(module, keep)
        except OSError as error:
            raise LaunchError(
                f"cannot start the job's agent: {error.strerror}. Check the limits that `ulimit -a` shows."
            ) from None

    def send(self, frame: bytes) -> None:
        with contextlib.suppress(OSError):  # `frames` reports an agent that has gone.
            self._link.sendall(frame, socket.MSG_NOSIGNAL)

    def frames(self) -> Iterator[Frame]:
        reader = FrameReader()
        with contextlib.suppress(ConnectionResetError):
            while data := self._link.recv(4 * CHUNK_BYTES):
                yield from reader.feed(data)

    def close(self, *, finished: bool) -> str:
        """Wait until the job's processes have ended. Return the words that complete "the agent ..."."""
        with contextlib.suppress(OSError):  # A copy in a forked child would keep a closed link open.
            self._link.shutdown(socket.SHUT_RDWR)
        self._link.close()
        assert self._process.stderr is not None
        with self._process.stderr:
            complaint = self._process.stderr.read().decode(errors="replace").strip()
        if not finished:
            self._kill_what_is_left()
        return describe_status(self._process.wait()) + (f":\n{complaint}" if complaint else ".")

    def _kill_what_is_left(self) -> None:
        """A killed agent takes its ranks with it, but not their descendants.

        Its id still names their session, because it has not been waited for yet. A daemon that has left
        the session is known by its environment.
        """
        agent = self._process.pid
        kill_all(lambda: job_processes(agent) | marked_orphans(agent, _JOB_VARIABLE, self._job_id))
