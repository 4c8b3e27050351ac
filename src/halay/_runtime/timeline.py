"""Opens the timeline: the first member of an engine starts the scribe, and all connect to it."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from halay._config import Settings, Timing
from halay._control.door import call
from halay._engine.engine import Engine
from halay._errors import notice
from halay._request import Kind, Request, Signature
from halay._runtime.register import register
from halay._timing.line import Line
from halay._timing.recorder import Books
from halay._timing.talk import DOOR_NAME, Plan
from halay._timing.trace import Identity

# Each attempt of a job has processes of its own in the trace, as those of the one before may have calls left open.
_PROCESSES_AN_ATTEMPT = 1_000_000
_CONNECT_SECONDS = 20.0
_SIGNATURE = Signature(Kind.AGREEMENT, note="opened the timeline")


class _Invitation(NamedTuple):
    ip: str = ""
    port: int = 0
    nonce: str = ""
    origin: float = 0.0
    shift: float = 0.0
    plan: Plan | None = None
    error: str = ""


class Timeline:
    """This process's part in it, over any number of sessions."""

    def __init__(self, books: Books, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the books gain or lose their trace."""
        self._books = books
        self._on_change = on_change
        self.line: Line | None = None
        self.is_chief = False
        # Whether the ranks have met to open the timeline, even if this one has then not reached the scribe.
        self.has_met = False
        self._hands_down = False
        self._clock: tuple[float, float] | None = None  # The timeline's origin, and the shift that leads to it.
        self._written: set[str] = set()
        self._handed_down: list[Plan | None] = []  # From the last generation of an elastic job.

    def open(self, engine: Engine, settings: Settings, secret: str, occasion: str) -> None:
        """Every member of the engine calls it. They raise together if the first cannot write the file."""

        def exchange(post: object) -> list[bytes]:
            posts = engine.run(Request(_SIGNATURE, occasion, payload=json.dumps(post).encode()))
            return [each or b"null" for each in posts or ()]

        if all(map(json.loads, exchange(self.has_met))):
            return
        with contextlib.ExitStack() as stack:
            own = None if engine.me else stack.enter_context(self._starting_scribe(settings, secret, engine.address))
            invitation = _Invitation(*json.loads(exchange(own)[0]))
            plan = invitation.plan and Plan(*invitation.plan)
            if invitation.error and not (plan and plan.is_continued):
                raise ValueError(f"{occasion}: {invitation.error}")
            if invitation.error:  # A file that has served before must not end the job now.
                plan = None
                if not engine.me:
                    notice(f"{invitation.error} The job goes on.")
            line = None if self.has_met else self._connect(invitation, _identify(engine, settings), secret)
            if not self.has_met:
                self.line, self.is_chief, self.has_met = line, not engine.me, True
            exchange(None)  # From here on, an order reaches all.
        register.wants_timeline = self._hands_down = settings.worker is not None
        if line and plan:
            self._written.add(plan.path)
            line.begin_with(plan)

    def leave(self) -> None:
        line, self.line, self.has_met = self.line, None, False
        if line is not None:
            line.close()
            self._clock = self._clock and (self._clock[0], line.shift)
            if self._hands_down:
                self._handed_down = [line.plan and line.plan._replace(is_continued=True)]
        self._hands_down = False

    def _plan(self, timing: Timing) -> Plan | None:
        if self._handed_down:
            return self._handed_down[0]
        if not timing.timeline_path:
            return None
        is_launchers = timing.timeline == timing.launchers_timeline
        path = timing.timeline if is_launchers else os.path.abspath(timing.timeline)
        return Plan(path, timing.marks_cycles, path in self._written or timing.attempt > 0, is_launchers)

    @contextlib.contextmanager
    def _starting_scribe(self, settings: Settings, secret: str, ip: str) -> Iterator[_Invitation]:
        """It admits ranks until the block ends."""
        timing, nonce = settings.timing, os.urandom(16).hex()
        plan, pipe = self._plan(timing), find_pipe(timing)
        origin = self._clock[0] if self._clock else timing.origin or time.time()
        known_shift = self._clock[1] if self._clock else time.time() - origin - time.monotonic()
        given = {"ip": ip, "secret": f"{secret}/{nonce}", "origin": origin, "pipe": pipe, "plan": plan}
        with contextlib.ExitStack() as stack:
            try:
                scribe = stack.enter_context(
                    subprocess.Popen(
                        [sys.executable, "-P", "-m", "halay._timing.scribe"],
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                        pass_fds=[] if pipe is None else [pipe],
                        env=os.environ | {"PYTHONPATH": _search_path()},
                        bufsize=0,
                    )
                )
                assert scribe.stdin and scribe.stdout
                scribe.stdin.write(json.dumps(given).encode() + b"\n")
                port, kept_origin, error = json.loads(scribe.stdout.readline())
                # Perfetto drops what lies before zero, as it would on a host whose date is behind the launcher's.
                shift = max(known_shift + origin - kept_origin, -time.monotonic())
                invitation = _Invitation(ip, port, nonce, kept_origin, shift, plan, error)
            except (OSError, ValueError) as failure:
                invitation = _Invitation(plan=plan, error=f"the timeline's writer did not start: {failure}.")
            yield invitation

    def _connect(self, invitation: _Invitation, identity: Identity, secret: str) -> Line | None:
        ip, port, nonce, origin, shift, *_ = invitation
        if not port:
            return None
        hello = {"process": identity.number, "shift": shift}
        try:
            with contextlib.ExitStack() as on_error:
                connection = call(ip, port, f"{secret}/{nonce}", DOOR_NAME, hello, _CONNECT_SECONDS)
                line = Line(on_error.enter_context(connection), shift, identity, self._books, self._on_change)
                on_error.pop_all()
        except OSError as error:
            notice(f"the timeline will lack {identity.title}, which cannot connect to {ip}, port {port}: {error}.")
            return None
        self._clock = (origin, line.shift)
        return line


def find_pipe(timing: Timing) -> int | None:
    """A program between the agent and this one may have closed it, and its number may be another file's by now."""
    with contextlib.suppress(OSError):
        if timing.pipe and os.fstat(timing.pipe[0]).st_ino == timing.pipe[1]:
            return timing.pipe[0]
    return None


def _identify(engine: Engine, settings: Settings) -> Identity:
    rank, host, attempt = engine.members.ranks[engine.me], settings.placement.hostname, settings.timing.attempt
    if settings.worker is not None:
        number, title = settings.worker, f"worker {settings.worker} ({host})"
    else:  # A job may be a part of what was launched.
        number = settings.placement.rank if settings.placement.size > 1 else rank
        title = f"rank {number} ({host}){f', attempt {attempt + 1}' * bool(attempt)}"
    # Perfetto takes process 0 for the kernel's.
    return Identity(attempt * _PROCESSES_AN_ATTEMPT + number + 1, title, f"rank {rank} of {len(engine.members)}")


def _search_path() -> str:
    """Ray and Spark may have put Halay on this process's path only."""
    here = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), here]))
