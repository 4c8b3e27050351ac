"""The process that owns the ranks of one host.

It leads a session of its own, so nothing that is sent to the launcher's terminal or process group reaches
it or the ranks. However the launcher dies, the agent outlives it, sees the link close, and ends the job.
"""

import contextlib
import os
import signal
import time
from typing import TYPE_CHECKING

from halay._config import RENDEZVOUS_VARIABLE, Placement, usable_cores
from halay._control.messages import Message
from halay._control.server import Rendezvous
from halay._launch.blame import Exit, Failure, chain_of_losses, signal_name
from halay._launch.channel import Channel
from halay._launch.children import Children
from halay._launch.ending import Ending, Step
from halay._launch.environment import thread_limits, transplant, user_name
from halay._launch.job import LaunchError
from halay._launch.link import Frame, Kind, pack, pack_fields
from halay._launch.order import Order, read_order
from halay._launch.processes import STOP_SIGNALS, job_processes, send_signal, survivable_signals
from halay._launch.readiness import cannot_run, check_command, enter_folder
from halay._launch.relay import Relay
from halay._launch.starter import Starter
from halay._launch.torchrun import Master, Site, host_variables, master_for, rank_variables, reserved_port
from halay._launch.visible_devices import HostDevices
from halay._launch.warden import Warden

if TYPE_CHECKING:
    from halay._launch.scouting import Scout

_ORPHANED_SECONDS = 1.0
# Open MPI's mpirun doesn't wait for a slow reader: it drops what is unread when it exits.
_MPIRUN_BACKLOG_BYTES = 256 * 1024 * 1024


def main(link: int) -> None:
    serve(Channel(link, link), to_switchboard=False)


def serve(link: Channel, *, to_switchboard: bool) -> None:
    Agent(open_relay(link, to_switchboard=to_switchboard), to_switchboard).run()


def open_relay(link: Channel, *, to_switchboard: bool) -> Relay:
    return Relay(link, [signal.SIGCHLD, *STOP_SIGNALS, *survivable_signals()], to_switchboard=to_switchboard)


class Agent:
    _order: Order
    _rendezvous: Rendezvous
    _warden: Warden

    def __init__(self, relay: Relay, is_one_of_many: bool) -> None:
        self._relay = relay
        self._is_one_of_many = is_one_of_many
        self._starter = Starter(relay)
        self._children = Children()
        self._ending = Ending()
        self._held = contextlib.ExitStack()  # For as long as this process lives.
        self._scout: Scout | None = None
        self._devices: HostDevices | None = None
        self._grace_seconds = 0.0
        self._started = False
        self._stopping = False
        self._has_failed = False
        self._ranks: set[int] = set()
        # The first rank to fail here, the peer that it lost, and so on. Other agents may add to them.
        self._suspects: set[int] = set()

    def run(self) -> None:
        survivors: set[int] = set()
        while self._reap() or self._has_work_ahead():
            self._follow_losses()
            frames, signals = self._relay.wait(self._seconds_to_next_duty())
            for frame in frames:
                self._obey(frame)
            for number in signals:
                if number in STOP_SIGNALS and not self._stopping:
                    self._on_stop_signal(number)
            self._give_up_frozen_ranks()
            if not self._relay.connected:
                self._stop(signal.SIGTERM, _ORPHANED_SECONDS)
            due = self._ending.take_due(time.monotonic())
            for step in due:
                self._take(step)
            if Step.GIVE_UP in due:
                survivors = job_processes(os.getpid())
                break
        self._follow_losses()
        self._relay.finish(pack_fields(Kind.FINISHED, survivors=sorted(survivors)))

    def _has_work_ahead(self) -> bool:
        return not (self._started or self._stopping)

    def _is_on_watch(self) -> bool:
        return bool(self._children.running) and not (self._stopping or self._has_failed)

    def _seconds_to_next_duty(self) -> float | None:
        seconds = self._ending.seconds_to_next_step(time.monotonic())
        return self._warden.seconds_to_tick(seconds) if self._is_on_watch() else seconds

    def _give_up_frozen_ranks(self) -> None:
        """Each counts as exited at once, because SIGKILL may take effect only when it thaws."""
        for pid, victims in self._warden.find_frozen().items() if self._is_on_watch() else ():
            if self._order.elastic_host:
                send_signal(signal.SIGKILL, victims)
            else:  # It is killed with the rest of the job, so that its peers learn the reason first.
                self._warden.announce_freeze(self._children.running[pid])
            self._note_exit(pid, -signal.SIGKILL, self._warden.limit)

    def _on_stop_signal(self, number: int) -> None:
        where = f" on {os.uname().nodename}" if self._is_one_of_many else ""
        self._abort(Failure(128 + number, f"the job's agent{where} received {signal_name(number)}."))
        self._stop(number, self._grace_seconds)

    def _obey(self, frame: Frame) -> None:
        if frame.kind is Kind.CALL:
            self._starter.add_to_call(frame.body)
        elif frame.kind is Kind.ORDER:
            self._prepare(read_order(frame.fields()))
        elif frame.kind is Kind.START:
            self._start(frame)
        elif frame.kind is Kind.PROBE:
            assert self._scout is not None
            self._scout.probe(frame, self._relay.post)
        elif frame.kind is Kind.HUB:
            self._rendezvous.deliver(frame.rank, frame.fields())
        elif frame.kind is Kind.FAILED:
            self._note_failure()
        elif frame.kind is Kind.SUSPECT:
            self._suspects.add(frame.rank)
        elif frame.kind in (Kind.FROZEN, Kind.ASK, Kind.ACCOUNTS):
            self._warden.obey(frame)
        elif frame.kind is Kind.STOP:
            self._stop(**frame.fields())
        elif frame.kind is Kind.SIGNAL:
            self._pass_on(**frame.fields())

    def _pass_on(self, number: int) -> None:
        if number in (signal.SIGSTOP, signal.SIGCONT):
            self._warden.is_suspended = number == signal.SIGSTOP
            self._children.signal_groups(number)
        else:  # It would kill a rank's data loaders, which have no handler for it.
            send_signal(number, self._children.running)

    def _prepare(self, order: Order) -> None:
        self._order = order
        self._grace_seconds = order.grace_seconds
        self._ranks = {placement.rank for placement in order.placements}
        self._rendezvous = Rendezvous(order.secret, self._send_up)
        to_switchboard = self._relay.post if self._is_one_of_many else None
        self._warden = Warden(order, self._rendezvous.environment[RENDEZVOUS_VARIABLE], to_switchboard)
        if order.is_mpirun:
            self._relay.backlog_limit = _MPIRUN_BACKLOG_BYTES
        host = order.elastic_host or order.placements[0].hostname
        if order.devices:
            self._devices = HostDevices(order.devices, host, os.environ)
        if not self._is_one_of_many:
            if failure := self._check_devices():
                self._abort(failure)
                self._stop(signal.SIGKILL, 0.0)
            return
        os.umask(order.umask)
        if order.input is None:  # This is not the launcher's machine.
            environment = transplant(
                order.environment,
                os.environ,
                order.assigned,
                scheduled=order.scheduler is not None,
                other_user=user_name() != order.user,
            )
            self._order = order._replace(environment=environment)
        failure = enter_folder(host, order.folder) or check_command(host, order.command, order.environment)
        if failure := failure or self._check_devices():
            self._abort(failure)
        else:
            self._report_ready()

    def _check_devices(self) -> Failure | None:
        try:
            if self._devices:
                self._devices.variables(len(self._order.placements))
        except LaunchError as error:
            return Failure(2, str(error))
        return None

    def _report_ready(self) -> None:
        if self._order.host_count > 1:
            from halay._launch import scouting  # A job on one host starts sooner without it.

            try:
                self._scout = scouting.Scout(self._order)
            except ValueError as error:
                self._abort(Failure(1, str(error)))
                return
        port = self._held.enter_context(reserved_port())
        self._relay.send(pack_fields(Kind.READY, port=port, **self._scout.card if self._scout else {}))

    def _send_up(self, rank: int, message: Message) -> None:
        self._relay.post(pack_fields(Kind.HUB, rank, **message))

    def _start(self, frame: Frame) -> None:
        if self._stopping:
            return
        self._started = True
        order = self._order
        self._relay.silence_limit = order.silence_seconds
        environment = order.environment | thread_limits(order.environment, usable_cores(), len(order.placements))
        if self._scout:
            self._scout.close()
        if self._is_one_of_many:
            environment |= host_variables(Master(**frame.fields()), environment)
        elif not order.is_mpirun:
            environment |= host_variables(master_for(0, [Site(self._held.enter_context(reserved_port()))]), environment)
        try:
            for placement in order.placements:
                own = {} if order.is_mpirun else self._variables_for(placement) | rank_variables(placement)
                if self._devices:
                    own |= self._devices.variables(placement.local_size)[placement.local_rank]
                self._spawn(environment | own, placement.rank)
        except OSError as error:
            host = order.placements[0].hostname if self._is_one_of_many else None
            self._abort(cannot_run(error, order.command[0], host))
            self._stop(signal.SIGKILL, 0.0)
        self._rendezvous.start()

    def _variables_for(self, placement: Placement) -> dict[str, str]:
        variables = self._rendezvous.environment | placement.as_environment()
        if self._order.scheduler == "Slurm":  # The agent is task 0 of its step, and each rank would seem to be that.
            place = {"PROCID": placement.rank, "LOCALID": placement.local_rank, "NODEID": self._order.host_index}
            variables |= {f"SLURM_{name}": str(number) for name, number in place.items()}
        return variables

    def _spawn(self, environment: dict[str, str], rank: int) -> None:
        process = self._starter.start(self._order, environment, rank)
        self._children.add(rank, process)
        self._warden.admit(rank, process.pid)
        threads = environment["OMP_NUM_THREADS"]
        host = environment.get("HOROVOD_HOSTNAME")
        self._relay.send(pack_fields(Kind.STARTED, rank, pid=process.pid, threads=threads, host=host))

    def _reap(self) -> bool:
        return self._children.reap(self._note_exit)

    def _note_exit(self, pid: int, status: int, frozen_for: float = 0.0) -> None:
        rank = self._children.remove(pid, status)
        end = Exit(rank, status, self._rendezvous.rank_lost_by(rank), self._children.was_told_to_end(pid), frozen_for)
        self._rendezvous.rank_exited(rank, end.how)
        self._warden.release(rank, end.how)
        self._relay.send(pack_fields(Kind.EXITED, rank, **end._asdict()))
        self._draw_consequences(rank, end.failed)

    def _draw_consequences(self, rank: int, has_failed: bool) -> None:
        if has_failed and not self._has_failed:
            self._suspects.add(rank)
            self._note_failure()
        if not self._children.running:
            self._ending.after_last_rank(time.monotonic())

    def _note_failure(self) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._ending.after_failure(time.monotonic())

    def _follow_losses(self) -> None:
        """Where a chain of losses leaves this host, the next rank's agent must learn of it."""
        for suspect in list(self._suspects):
            for rank in set(chain_of_losses(suspect, self._rendezvous.rank_lost_by)) - self._suspects:
                self._suspects.add(rank)
                if rank not in self._ranks:
                    self._relay.send(pack(Kind.SUSPECT, rank))

    def _abort(self, failure: Failure) -> None:
        self._relay.send(pack_fields(Kind.ABORTED, **failure._asdict()))

    def _stop(self, number: int, seconds: float) -> None:
        """A further call can only shorten the time."""
        if not self._stopping:
            self._stopping = True
            self._children.ask_to_end(number)
        self._ending.kill_at(time.monotonic() + seconds)

    def _take(self, step: Step) -> None:
        spared = self._leaving_ranks()
        if step is Step.TERMINATE:
            self._children.terminate_all(self._children.running if self._stopping else spared)
        elif step is Step.KILL_RANKS:
            self._children.kill_ranks(spared)
        elif step is Step.KILL_ALL:
            self._children.kill_all(spared)

    def _leaving_ranks(self) -> set[int]:
        """A rank that the others lost is on its way out, and its own exit code is the one to report."""
        if self._stopping or not self._ending.spares_the_cause(time.monotonic()):
            return set()
        self._follow_losses()
        return self._children.of_ranks(self._suspects)
