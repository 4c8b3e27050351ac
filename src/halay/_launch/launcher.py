"""The process that the user started: it shows the ranks' output, passes signals on, and gives the verdict."""

import collections
import contextlib
import os
import shlex
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from types import FrameType

from halay._launch.blame import (
    Exit,
    Failure,
    find_failure,
    find_mpirun_dead_end,
    find_mpirun_failure,
    signal_name,
    with_testimony,
)
from halay._launch.briefing import make_order
from halay._launch.job import Job
from halay._launch.link import CHUNK_BYTES, MPIRUN, Frame, Kind, pack, pack_fields
from halay._launch.local_agent import LocalAgent
from halay._launch.output import Output
from halay._launch.readiness import check_command
from halay._launch.torchrun import RESTART_COUNT_VARIABLE, Site, reserved_port

_STDERR_TAIL_BYTES = 64 * 1024
# An elastic job may lose any number of workers. The error output of this many is kept for the verdict.
_REMEMBERED_EXITS = 256
# Tools such as `timeout` signal both the launcher and its group. That is one request, not an impatient two.
_REPEAT_SECONDS = 0.5
# It takes a stream that holds the output of all ranks apart.
_Sorter = Callable[[bytes], list[Frame]]


@dataclass(frozen=True)
class Outcome:
    failure: Failure | None
    signal: int | None  # The signal that stopped the launcher.
    results: dict[int, bytearray]
    workers: list[int]  # Of an elastic job: those of its last generation, by rank.
    # Nothing has gone wrong but for the ranks' own failures, and every process is known to have ended.
    is_clean: bool
    sites: list[Site]  # After a check of the hosts.


def launch_and_report(job: Job) -> int:
    """Run the job, say last of all why it failed, and return its exit code."""
    output = Output(job)
    restarts = 0
    while failure := (outcome := _launch_and_summarize(job, output)).failure:
        if restarts == job.max_restarts or not outcome.is_clean or not _can_be_run(job):
            if job.max_restarts and outcome.signal is None:
                why = "no restart is left" if restarts == job.max_restarts else "this failure allows no restart"
                output.say(f"the job ends with attempt {restarts + 1} of {job.max_restarts + 1}: {why}.")
            output.say(failure.text)
            return failure.code
        restarts += 1
        output.say(failure.text)
        output.announce_restart(
            f"restarting the job after a rank's failure: attempt {restarts + 1} of {job.max_restarts + 1}."
        )
        job = replace(job, environment=job.environment | {RESTART_COUNT_VARIABLE: str(restarts)})
    return 0


def _launch_and_summarize(job: Job, output: Output) -> Outcome:
    outcome = launch(job, output)
    if output.collector and (summary := output.collector.conclude(has_failed=outcome.failure is not None)):
        output.say(summary)
    return outcome


def _can_be_run(job: Job) -> bool:
    """On this machine alone, a missing script shows only as a failed rank. Other agents check before they start."""
    return job.route is not None or check_command(os.uname().nodename, job.command, job.environment) is None


def launch(job: Job, output: Output) -> Outcome:
    if job.mpi is None:
        return Launcher(job, output).run()
    # Other jobs start sooner without these.
    from halay._launch.mpi_output import MpiOutput, call_as_input
    from halay._launch.mpirun import find_mpirun, logs_in_by_ssh, with_mpirun
    from halay._launch.visible_devices import HostDevices

    if job.devices and job.route is None:  # The ranks would each find too few, as a failure of their own.
        HostDevices(job.devices, job.placements[0].hostname, {}).variables(len(job.placements))
    mpirun = find_mpirun(job)
    mpi_job = with_mpirun(job, *mpirun)  # What it refuses is refused before any login.
    if job.route and logs_in_by_ssh(job):  # mpirun may wait for ever for a bad host, and doesn't say what is wrong.
        check = replace(job, mpi=None, call=None, route=job.route._replace(only_check=True))
        if (outcome := Launcher(check, output).run()).failure:
            return outcome
        mpi_job = with_mpirun(job, *mpirun, outcome.sites)
    with reserved_port() as port:
        if job.route is None:
            mpi_job = with_mpirun(job, *mpirun, [Site(port)])
        if job.verbose:
            output.say(f"starting {shlex.join(mpi_job.command)}")
        sorters = {kind: MpiOutput(kind, len(job.placements)).feed for kind in (Kind.STDOUT, Kind.STDERR)}
        return Launcher(mpi_job, output, sorters, call_as_input(job.call or b"")).run()


def _start_agent(job: Job) -> LocalAgent:
    if job.route is None:
        return LocalAgent("agent")
    if job.route.task_links:
        return LocalAgent("tasks.switchboard", job.route.task_links)
    return LocalAgent("elastic.switchboard" if job.is_elastic else "switchboard")


class Launcher:
    def __init__(
        self, job: Job, output: Output, sorters: Mapping[Kind, _Sorter] | None = None, pieces: Iterable[bytes] = ()
    ) -> None:
        self._job = job
        self._sorters = sorters or {}
        self._pieces = iter(pieces)  # Of a call that rank 0 asks for through mpirun.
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
            self._send_job()
            with self._handling_signals():  # Only now, because a handler must not write inside a frame.
                for frame in self._agent.frames():
                    sort = self._sorters.get(frame.kind)
                    for each in sort(frame.body) if sort else [frame]:
                        self._receive(each)
        finally:
            agent_end = self._agent.close(finished=self._finished)
        if self._job.mpi:
            failure = find_mpirun_failure(self._exits, self._stderr) or self._aborted
        elif self._job.is_elastic:  # Its switchboard alone knows which exits matter.
            failure = self._aborted and with_testimony(self._aborted, self._stderr)
        else:
            if self._job.is_one_program:  # Its traceback is on the screen already, with no other rank's between.
                self._stderr.pop(0, None)
            failure = find_failure(self._exits, self._job.placements, self._stderr, self._aborted)
        if failure is None and not self._finished:
            failure = Failure(1, f"the job has ended, because the agent that owned its ranks {agent_end}")
        is_clean = self._finished and self._aborted is None and not self._has_survivors
        return Outcome(failure, self._signal, self._results, self._workers, is_clean, self._sites)

    def _send_job(self) -> None:
        job = self._job
        call = job.call if job.call and not job.mpi else b""
        for start in range(0, len(call), CHUNK_BYTES):
            self._agent.send(pack(Kind.CALL, 0, call[start : start + CHUNK_BYTES]))
        self._agent.send(self._order._replace(environment=job.environment | self._agent.environment).pack())
        self._agent.send(pack_fields(Kind.START, **job.route._asdict() if job.route else {}))

    def _receive(self, frame: Frame) -> None:
        kind, rank, body = frame
        who = "mpirun" if self._job.mpi else f"{'worker' if self._job.is_elastic else 'rank'} {rank}"
        if kind is Kind.STDERR:
            self._stderr[rank] += body
            del self._stderr[rank][:-_STDERR_TAIL_BYTES]
        if kind in (Kind.STDOUT, Kind.STDERR):
            self._output.write(kind, rank, body)
            if self._output.reader_left and self._stopped_at is None:
                self._stop(signal.SIGTERM, Failure(128 + signal.SIGPIPE, "stopped: the output was closed."))
            if rank == MPIRUN and self._stopped_at is None and (failure := find_mpirun_dead_end(self._stderr[rank])):
                self._stop(signal.SIGTERM, failure)
        elif self._output.collector and (kind is Kind.TIMING or (kind is Kind.RESULT and self._job.call is None)):
            self._output.collector.feed(rank, body)  # Through mpirun, reports come as results do.
        elif kind is Kind.RESULT and not body:
            self._agent.send(next(self._pieces, b""))
        elif kind is Kind.RESULT:
            self._results[rank] += body
        elif kind is Kind.STARTED:
            fields = frame.fields()
            where = f" on {fields['host']}" if self._job.route else ""
            self._tell(f"{who} is process {fields['pid']}{where}, with OMP_NUM_THREADS={fields['threads']}.")
        elif kind is Kind.EXITED:
            self._exits.append(Exit(**frame.fields()))
            self._tell(f"{who} {self._exits[-1].how}.")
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
                for number, handler in handlers.items():
                    previous = signal.getsignal(number)
                    # nohup's wish is respected. But a shell script's `&` ignores SIGINT without being asked.
                    if previous is not None and (previous != signal.SIG_IGN or number == signal.SIGINT):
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
