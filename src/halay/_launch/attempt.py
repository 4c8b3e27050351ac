"""The launcher's part in one run of a job: it shows the ranks' output, passes signals on, and finds any failure."""

import collections
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType

from halay._launch.blame import (
    Exit,
    Failure,
    find_failure,
    signal_name,
    with_testimony,
)
from halay._launch.briefing import make_order
from halay._launch.job import Job
from halay._launch.link import CHUNK_BYTES, Frame, Kind, pack, pack_fields
from halay._launch.local_agent import LocalAgent
from halay._launch.output import Output
from halay._launch.torchrun import Site

_STDERR_TAIL_BYTES = 64 * 1024
# An elastic job may lose any number of workers. The error output of this many is kept for the verdict.
_REMEMBERED_EXITS = 256
# Tools such as `timeout` signal both the launcher and its group. That is one request, not an impatient two.
_REPEAT_SECONDS = 0.5


@dataclass(frozen=True)
class Outcome:
    failure: Failure | None
    signal: int | None  # The signal that stopped the launcher.
    results: dict[int, bytearray]
    workers: list[int]  # Of an elastic job: those of its last generation, by rank.
    # Nothing has gone wrong but for the ranks' own failures, and every process is known to have ended.
    is_clean: bool
    sites: list[Site]  # After a check of the hosts.


def _start_agent(job: Job) -> LocalAgent:
    if job.route is None:
        return LocalAgent("agent")
    if job.route.task_links:
        return LocalAgent("tasks.switchboard", job.route.task_links)
    return LocalAgent("elastic.switchboard" if job.is_elastic else "switchboard")


class Attempt:
    def __init__(self, job: Job, output: Output) -> None:
        self._job = job
        self._output = output
        self._exits: list[Exit] = []
        self._stderr: dict[int, bytearray] = collections.defaultdict(bytearray)
        self._results: dict[int, bytearray] = collections.defaultdict(bytearray)
        self._aborted: Failure | None = None
        self._signal: int | None = None
        self._stopped_at: float | None = None
        self._finished = False
        self._has_survivors = False
        self._workers: list[int] = []
        self._sites: list[Site] = []
        self._order = make_order(job)
        self._agent = _start_agent(job)

    def run(self) -> Outcome:
        try:
            self._send_call()
            self._send_job()
            with self._handling_signals():  # Only now, because a handler must not write inside a frame.
                for frame in self._agent.frames():
                    self._receive(frame)
        finally:
            agent_end = self._agent.close(finished=self._finished)
        failure = self._find_failure()
        if failure is None and not self._finished:
            failure = Failure(1, f"the job has ended, because the agent that owned its ranks {agent_end}")
        if failure and "Too many open files" in failure.text and "ulimit" not in failure.text:
            failure = failure._replace(text=f"{failure.text}\nRaise the limit on open files with `ulimit -n`.")
        is_clean = self._finished and self._aborted is None and not self._has_survivors
        return Outcome(failure, self._signal, self._results, self._workers, is_clean, self._sites)

    def _find_failure(self) -> Failure | None:
        if self._job.is_elastic:  # Its switchboard alone knows which exits matter.
            return self._aborted and with_testimony(self._aborted, self._stderr)
        if self._job.is_one_program:  # Its traceback is on the screen already, with no other rank's between.
            self._stderr.pop(0, None)
        return find_failure(self._exits, self._job.placements, self._stderr, self._aborted)

    def _name(self, rank: int) -> str:
        return f"{'worker' if self._job.is_elastic else 'rank'} {rank}"

    def _send_call(self) -> None:
        call = self._job.call or b""
        for start in range(0, len(call), CHUNK_BYTES):
            self._agent.send(pack(Kind.CALL, 0, call[start : start + CHUNK_BYTES]))

    def _send_job(self) -> None:
        job = self._job
        self._agent.send(self._order._replace(environment=job.environment | self._agent.environment).pack())
        self._agent.send(pack_fields(Kind.START, **job.route._asdict() if job.route else {}))

    def _receive(self, frame: Frame) -> None:
        kind, rank, body = frame
        if kind in (Kind.STDOUT, Kind.STDERR):
            self._show(kind, rank, body)
        elif kind is Kind.TIMING and self._output.collector:
            self._output.collector.feed(rank, body)
        elif kind is Kind.RESULT:
            self._results[rank] += body
        elif kind is Kind.STARTED:
            fields = frame.fields()
            where = f" on {fields['host']}" if self._job.route else ""
            self._tell(
                f"{self._name(rank)} is process {fields['pid']}{where}, with OMP_NUM_THREADS={fields['threads']}."
            )
        elif kind is Kind.EXITED:
            self._exits.append(Exit(**frame.fields()))
            self._tell(f"{self._name(rank)} {self._exits[-1].how}.")
            if self._job.is_elastic and len(self._exits) > _REMEMBERED_EXITS:
                self._stderr.pop(self._exits.pop(0).rank, None)
        elif kind is Kind.ABORTED:
            self._aborted = self._aborted or Failure(**frame.fields())
        elif kind is Kind.NOTICE:
            self._output.say(frame.fields()["text"])
        elif kind is Kind.FOUND:
            self._sites = [Site(*each) for each in frame.fields()["sites"]]
        elif kind is Kind.FINISHED:
            self._finished = True
            self._has_survivors = bool(frame.fields()["survivors"])
            self._workers = frame.fields().get("workers", [])
            for pid in frame.fields()["survivors"]:
                self._output.say(f"process {pid} survives SIGKILL: it is another user's, or stuck in a driver.")

    def _show(self, kind: Kind, rank: int, data: bytes) -> None:
        if kind is Kind.STDERR:
            self._stderr[rank] += data
            del self._stderr[rank][:-_STDERR_TAIL_BYTES]
        self._output.write(kind, rank, data)
        if self._output.reader_left and self._stopped_at is None:
            self._stop(signal.SIGTERM, Failure(128 + signal.SIGPIPE, "stopped: the output was closed."))

    def _tell(self, text: str) -> None:
        if self._job.verbose:
            self._output.say(text)

    def _stop(self, number: int, reason: Failure) -> None:
        self._aborted = self._aborted or reason
        self._stopped_at = time.monotonic()
        self._agent.send(pack_fields(Kind.STOP, number=number, seconds=self._job.grace_seconds))
        self._output.wait_for_readers_until(self._stopped_at + self._job.grace_seconds)

    @contextlib.contextmanager
    def _handling_signals(self) -> Iterator[None]:
        handlers: dict[int, Callable[[int, FrameType | None], None]] = {
            **dict.fromkeys((signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT), self._on_stop),
            **dict.fromkeys((signal.SIGUSR1, signal.SIGUSR2), self._pass_on),
            signal.SIGTSTP: self._on_suspend,
        }
        with contextlib.ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                # A shell script's `&` ignores SIGINT without being asked. With nohup, the job is to outlive the script.
                is_detached = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
                for number, handler in handlers.items():
                    previous = signal.getsignal(number)
                    is_ignored = previous == signal.SIG_IGN and (number != signal.SIGINT or is_detached)
                    if previous is not None and not is_ignored:
                        restore.callback(signal.signal, number, previous)
                        signal.signal(number, handler)
            yield

    def _on_stop(self, number: int, frame: FrameType | None) -> None:
        self._signal = self._signal or number
        if self._stopped_at is None:
            self._stop(number, Failure(128 + number, f"stopped by {signal_name(number)}."))
        elif number == signal.SIGINT and time.monotonic() - self._stopped_at > _REPEAT_SECONDS:
            self._agent.send(pack_fields(Kind.STOP, number=signal.SIGKILL, seconds=0))
            self._output.wait_for_readers_until(time.monotonic())

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        self._agent.send(pack_fields(Kind.SIGNAL, number=number))

    def _on_suspend(self, number: int, frame: FrameType | None) -> None:
        """Ctrl-Z pauses the ranks along with the launcher."""
        self._pass_on(signal.SIGSTOP, frame)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        signal.signal(number, self._on_suspend)
        self._pass_on(signal.SIGCONT, frame)
