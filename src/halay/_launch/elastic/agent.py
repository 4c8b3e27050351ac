"""The agent of an elastic job: it starts workers when it is told to, and outlives them."""

import signal
import time

from halay._config import WORKER_VARIABLE, Placement, usable_cores
from halay._launch.agent import Agent, open_relay
from halay._launch.blame import Exit, Failure
from halay._launch.environment import thread_limits
from halay._launch.guardian import guard
from halay._launch.job import LaunchError
from halay._launch.link import Frame, Kind, pack, pack_fields
from halay._launch.processes import send_signal
from halay._launch.readiness import cannot_run
from halay._launch.relay import Relay

# Between SIGTERM and SIGKILL for what a worker leaves behind, such as its data loaders.
_LEFTOVER_SECONDS = 1.0


def main() -> None:
    guard(lambda link: ElasticAgent(open_relay(link, to_switchboard=True)).run())


class ElasticAgent(Agent):
    def __init__(self, relay: Relay) -> None:
        super().__init__(relay, is_one_of_many=True)
        self._leftovers: dict[int, float] = {}  # When to kill each process group.
        self._device_of: dict[int, str] = {}  # By worker.

    def _has_work_ahead(self) -> bool:
        return not self._stopping

    def _reap(self) -> bool:
        self._sweep()
        return super()._reap()

    def _obey(self, frame: Frame) -> None:
        if frame.kind is Kind.SPAWN and not self._stopping:
            fields = frame.fields()
            self._start_worker(frame.rank, fields.pop("crowd"), Placement(**fields))
        elif frame.kind is Kind.DROP:
            send_signal(signal.SIGKILL, self._children.of_ranks([frame.rank]))
        elif frame.kind is not Kind.SPAWN:
            super()._obey(frame)

    def _report_ready(self) -> None:
        """Ranks change, so the workers get none of torchrun's variables, and need no port or address."""
        self._relay.send(pack(Kind.READY))

    def _start(self, frame: Frame) -> None:
        self._relay.silence_limit = self._order.silence_seconds
        self._rendezvous.start()

    def _start_worker(self, worker: int, crowd: int, placement: Placement) -> None:
        """`crowd` is the number of workers that may come to share this host's cores."""
        order = self._order
        environment = order.environment | thread_limits(order.environment, usable_cores(), max(1, crowd))
        environment |= self._variables_for(placement) | {WORKER_VARIABLE: str(worker), "HOROVOD_ELASTIC": "1"}
        try:
            if self._devices:
                device = self._devices.for_worker(placement.local_rank, self._device_of.values())
                environment[self._devices.variable] = self._device_of[worker] = device
            self._spawn(environment, worker)
        except LaunchError as error:
            self._report_false_start(worker, Failure(2, str(error)))
        except OSError as error:
            self._report_false_start(worker, cannot_run(error, order.command[0], order.elastic_host))

    def _report_false_start(self, worker: int, failure: Failure) -> None:
        self._device_of.pop(worker, None)
        self._relay.send(pack_fields(Kind.NOTICE, text=failure.text))
        self._relay.send(pack_fields(Kind.EXITED, worker, **Exit(worker, failure.code)._asdict()))

    def _on_stop_signal(self, number: int) -> None:
        """A machine that is being shut down signals every process. That is only its workers' notice."""
        if number == signal.SIGTERM:
            self._pass_on(number)
        else:
            super()._on_stop_signal(number)

    def _note_exit(self, pid: int, status: int, frozen_for: float = 0.0) -> None:
        worker = self._children.running[pid]
        self._rendezvous.hear_out(worker)
        super()._note_exit(pid, status, frozen_for)
        self._rendezvous.forget(worker)
        self._device_of.pop(worker, None)
        if not self._stopping:
            send_signal(signal.SIGTERM, [-pid])
            self._leftovers[pid] = time.monotonic() + _LEFTOVER_SECONDS

    def _draw_consequences(self, rank: int, has_failed: bool) -> None:
        if self._stopping:
            super()._draw_consequences(rank, has_failed=False)

    def _sweep(self) -> None:
        """Heartbeats wake the agent often enough for this."""
        for group in [group for group, due in self._leftovers.items() if due <= time.monotonic()]:
            del self._leftovers[group]
            send_signal(signal.SIGKILL, [-group])
