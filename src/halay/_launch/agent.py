"""The process that owns the ranks of one host.

It leads a session of its own, so nothing that is sent to the launcher's terminal or process group reaches
it or the ranks. However the launcher dies, the agent outlives it, sees the link close, and ends the job.
"""

import contextlib
import errno
import os
import signal
import socket
import subprocess
import time
from typing import Any

from halay._config import Placement, usable_cores
from halay._control.server import Rendezvous
from halay._launch.blame import Exit, chain_of_losses, describe_status, signal_name
from halay._launch.ending import Ending, Step
from halay._launch.environment import CALL_VARIABLE, thread_limits
from halay._launch.link import Frame, Kind, from_wire, pack_fields
from halay._launch.processes import Spawner, job_processes, send_signal
from halay._launch.relay import Relay

_ORPHANED_SECONDS = 1.0
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A scheduler may send these to every process of a job. They are meant for the ranks.
_SURVIVED_SIGNALS = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def main(link: int) -> None:
    with socket.socket(fileno=link) as connection, contextlib.closing(Rendezvous()) as rendezvous:
        # What the user ignores, as nohup does, stays ignored for the ranks to inherit.
        survived = [number for number in _SURVIVED_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        Agent(Relay(connection, [signal.SIGCHLD, *_STOP_SIGNALS, *survived]), rendezvous).run()


class Agent:
    def __init__(self, relay: Relay, rendezvous: Rendezvous) -> None:
        self._relay = relay
        self._rendezvous = rendezvous
        self._ending = Ending()
        self._call: int | None = None
        self._grace_seconds = 0.0
        self._started = False
        self._stopping = False
        self._running: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}  # By process id.
        self._signalled: set[int] = set()
        self._first_failure: int | None = None

    def run(self) -> None:
        survivors: set[int] = set()
        while self._reap() or not (self._started or self._stopping):
            frames, signals = self._relay.wait(self._ending.seconds_to_next_step(time.monotonic()))
            for frame in frames:
                self._obey(frame)
            for number in signals:
                if number in _STOP_SIGNALS and not self._stopping:
                    self._abort(128 + number, f"the job's agent received {signal_name(number)}.")
                    self._stop(number, self._grace_seconds)
            if not self._relay.connected:
                self._stop(signal.SIGTERM, _ORPHANED_SECONDS)
            due = self._ending.take_due(time.monotonic())
            for step in due:
                self._take(step)
            if Step.GIVE_UP in due:
                survivors = job_processes(os.getpid())
                break
        self._relay.finish(pack_fields(Kind.FINISHED, survivors=sorted(survivors)))

    def _obey(self, frame: Frame) -> None:
        if frame.kind is Kind.CALL:
            if self._call is None:
                self._call = os.memfd_create("halay-call")
            with open(self._call, "ab", closefd=False) as file:
                file.write(frame.body)
        elif frame.kind is Kind.START:
            self._start(frame.fields())
        elif frame.kind is Kind.STOP:
            self._stop(**frame.fields())
        elif (number := frame.fields()["number"]) in (signal.SIGSTOP, signal.SIGCONT):
            send_signal(number, [-pid for pid in self._running])
        else:  # It would kill a rank's data loaders, which have no handler for it.
            send_signal(number, self._running)

    def _start(self, order: dict[str, Any]) -> None:
        self._started = True
        self._grace_seconds = order["grace_seconds"]
        command = [from_wire(word) for word in order["command"]]
        placements = [Placement(**fields) for fields in order["placements"]]
        environment = {from_wire(name): from_wire(value) for name, value in order["environment"].items()}
        environment |= thread_limits(environment, usable_cores(), len(placements))
        environment |= self._rendezvous.environment
        spawner = Spawner()
        try:
            for placement in placements:
                self._spawn(spawner, command, environment | placement.as_environment(), placement.rank)
        except OSError as error:
            self._abort(127 if error.errno == errno.ENOENT else 126, _explain(error, command[0]))
            self._stop(signal.SIGKILL, 0.0)
        self._rendezvous.start()

    def _spawn(self, spawner: Spawner, command: list[str], environment: dict[str, str], rank: int) -> None:
        pipes = [self._relay.open_pipe(kind, rank) for kind in (Kind.STDOUT, Kind.STDERR)]
        keep = []
        if self._call is not None:
            pipes.append(self._relay.open_pipe(Kind.RESULT, rank))
            keep = [self._call, pipes[-1]]
            environment[CALL_VARIABLE] = ",".join(map(str, keep))
        try:
            process = spawner.spawn(command, environment, 0 if rank == 0 else subprocess.DEVNULL, pipes, keep)
        finally:
            for pipe in pipes:
                os.close(pipe)
        self._running[process.pid] = (rank, process)
        threads = environment["OMP_NUM_THREADS"]
        self._relay.send(pack_fields(Kind.STARTED, rank, pid=process.pid, threads=threads))

    def _reap(self) -> bool:
        """Collect the children that have ended, adopted ones too. Return whether any child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid in self._running:
                self._note_exit(pid, os.waitstatus_to_exitcode(status))

    def _note_exit(self, pid: int, status: int) -> None:
        rank, process = self._running.pop(pid)
        process.returncode = status
        self._rendezvous.rank_exited(rank, describe_status(status))
        end = Exit(rank, status, self._rendezvous.rank_lost_by(rank), pid in self._signalled)
        self._relay.send(pack_fields(Kind.EXITED, rank, **end._asdict()))
        if end.failed and self._first_failure is None:
            self._first_failure = rank
            self._ending.after_failure(time.monotonic())
        if not self._running:
            self._ending.after_last_rank(time.monotonic())

    def _abort(self, code: int, text: str) -> None:
        self._relay.send(pack_fields(Kind.ABORTED, code=code, text=text))

    def _stop(self, number: int, seconds: float) -> None:
        """Signal each rank's process group, as a terminal would. A further call can only shorten the time."""
        if not self._stopping:
            self._stopping = True
            self._signalled.update(self._running)
            for each in (number, signal.SIGCONT):
                send_signal(each, [-pid for pid in self._running])
        self._ending.kill_at(time.monotonic() + seconds)

    def _take(self, step: Step) -> None:
        spared = self._leaving_ranks()
        if step is Step.TERMINATE:
            spared = set(self._running) if self._stopping else spared
            self._signal(signal.SIGTERM, job_processes(os.getpid(), except_under=spared) - self._signalled)
        elif step is Step.KILL_RANKS:
            self._signal(signal.SIGKILL, set(self._running) - spared)
        elif step is Step.KILL_ALL:
            self._signal(signal.SIGKILL, job_processes(os.getpid(), except_under=spared))

    def _leaving_ranks(self) -> set[int]:
        """A rank that the others lost is on its way out, and its own exit code is the one to report."""
        if self._first_failure is None or self._stopping or not self._ending.spares_the_cause(time.monotonic()):
            return set()
        blamed = chain_of_losses(self._first_failure, self._rendezvous.rank_lost_by)
        return {pid for pid, (rank, _) in self._running.items() if rank in blamed}

    def _signal(self, number: int, pids: set[int]) -> None:
        self._signalled |= pids
        send_signal(number, pids)


def _explain(error: OSError, program: str) -> str:
    if error.filename is None:
        advice = "The machine may not have room for this many ranks."
    elif program.endswith(".py") and os.path.isfile(program):
        advice = f"Put the interpreter before a script: python {program}"
    elif " " in program:
        advice = "Give the program and its arguments as separate words, with no quotes around them all."
    elif error.errno == errno.ENOENT:
        advice = "Check its spelling, the PATH, and the interpreter on its #! line if it is a script."
    else:
        advice = "It must be an executable program, or an executable script with a #! line."
    return f"cannot run {program!r}: {error.strerror}. {advice}"
