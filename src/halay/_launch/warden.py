"""An agent's watch over its ranks: it finds those that are frozen, and tells whoever asks what all are doing."""

import contextlib
import json
import math
import queue
import select
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from halay._config import read_heartbeat_seconds
from halay._diagnosis import desk
from halay._diagnosis.account import Account, State
from halay._diagnosis.pulse import Pulse, find_pulse, is_stopped, tick_seconds
from halay._diagnosis.sockets import Address, accept_all, desk_name, job_name, listen
from halay._diagnosis.survey import announce_freeze, survey
from halay._launch.inquiry import encode_job
from halay._launch.link import Frame, Kind, pack
from halay._launch.order import Order

_SWITCHBOARD_SECONDS = desk.HOST_SECONDS + 0.5


@dataclass
class _Ward:
    pid: int  # Of the agent's child, which may be a shell around the process that has the pulse.
    pulse: Pulse | None = None
    is_heir: bool = False
    stopped_ticks: int = 0

    @property
    def silent_ticks(self) -> int:
        return self.pulse.silent_ticks if self.pulse else self.stopped_ticks

    def replace_pulse(self, pulse: Pulse | None, is_heir: bool = False) -> None:
        if self.pulse:
            self.pulse.close()
        self.pulse, self.is_heir = pulse, is_heir


class Warden:
    """Ranks are known by their numbers. Questions are answered in threads, since a survey may take seconds."""

    def __init__(self, order: Order, rendezvous: str, to_switchboard: Callable[[bytes], None] | None) -> None:
        self.is_suspended = False
        self.limit = read_heartbeat_seconds(order.environment)
        self._order, self._job, self._to_switchboard = order, job_name(rendezvous), to_switchboard
        self._host = order.elastic_host or order.placements[0].hostname
        self._wards: dict[int, _Ward] = {}
        self._exited: dict[int, Account] = {}
        self._next_tick = math.inf
        self._whole_job: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def admit(self, number: int, pid: int) -> None:
        if self._order.is_mpirun:  # Its ranks watch each other.
            return
        self._wards[number] = _Ward(pid)
        if self._next_tick == math.inf:
            self._next_tick = 0.0
            with contextlib.suppress(OSError):  # The job can run without being asked.
                threading.Thread(target=self._serve, args=[listen(desk_name(self._job))], daemon=True).start()

    def release(self, number: int, how: str) -> None:
        if ward := self._wards.get(number):
            if not self._order.elastic_host:
                self._exited[number] = Account(number, self._host, State.EXITED, note=how)
            ward.replace_pulse(None)
            del self._wards[number]

    def seconds_to_tick(self, at_most: float | None) -> float | None:
        if not self._wards:
            return at_most
        return min(max(0.0, self._next_tick - time.monotonic()), math.inf if at_most is None else at_most)

    def find_frozen(self) -> dict[int, list[int]]:
        """By the process id of each child that has been frozen for the limit: what to kill to be rid of it."""
        if time.monotonic() < self._next_tick:
            return {}
        tick = tick_seconds(self.limit)
        self._next_tick = time.monotonic() + tick
        for number, ward in self._wards.items():
            self._feel(number, ward)
        frozen = [ward for ward in self._wards.values() if ward.silent_ticks * tick >= self.limit]
        return {ward.pid: [ward.pid, -ward.pid, (ward.pulse and ward.pulse.pid) or ward.pid] for ward in frozen}

    def announce_freeze(self, number: int) -> None:
        announce_freeze(self._job, self._wards.keys() - {number}, number)

    def obey(self, frame: Frame) -> None:
        if frame.kind is Kind.FROZEN:
            self.announce_freeze(frame.rank)
        elif frame.kind is Kind.ACCOUNTS:
            self._whole_job.put(frame.body)
        else:
            threading.Thread(target=self._send_accounts, daemon=True).start()

    def _feel(self, number: int, ward: _Ward) -> None:
        if ward.pulse:
            ward.pulse.tick()
            if ward.pulse.has_ended:
                ward.replace_pulse(None)
        with contextlib.suppress(OSError):  # Out of descriptors.
            if not ward.is_heir and (heir := find_pulse(Address(self._job, number, is_heir=True))):
                ward.replace_pulse(heir, is_heir=True)
            ward.pulse = ward.pulse or find_pulse(Address(self._job, number))
        ward.stopped_ticks = ward.stopped_ticks + 1 if ward.pulse is None and is_stopped(ward.pid) else 0
        if self.is_suspended:
            ward.stopped_ticks = 0
            if ward.pulse:
                ward.pulse.silent_ticks = 0

    def _serve(self, listener: socket.socket) -> None:
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        while poller.poll():
            if callers := accept_all(listener):
                encoded = self._ask_switchboard() or encode_job(self._order, self._survey())
                desk.answer(callers + accept_all(listener), encoded)
            else:  # Out of descriptors, or a stranger.
                time.sleep(0.05)

    def _ask_switchboard(self) -> bytes | None:
        if self._to_switchboard is None:
            return None
        self._whole_job = queue.SimpleQueue()  # Rid of any answer that came too late.
        self._to_switchboard(pack(Kind.ASK))
        with contextlib.suppress(queue.Empty):
            return self._whole_job.get(timeout=_SWITCHBOARD_SECONDS)
        return None

    def _send_accounts(self) -> None:
        assert self._to_switchboard is not None
        self._to_switchboard(pack(Kind.ACCOUNTS, 0, json.dumps(self._survey()).encode()))

    def _survey(self) -> list[Account]:
        wards = self._wards.copy()
        try:
            heard = survey(self._job, wards, self._host)
        except OSError:  # Out of descriptors.
            return [Account(number, self._host, State.UNREACHABLE) for number in wards]
        accounts = {n: self._complete(n, ward, heard.get(n)) for n, ward in wards.items() if n in self._wards}
        return list((accounts | self._exited).values())

    def _complete(self, number: int, ward: _Ward, account: Account | None) -> Account:
        if account is None:
            state = State.FROZEN if is_stopped(ward.pid) else State.STARTING
            account = Account(number, self._host, state, ward.pid, note="has not imported Halay yet")
        if account.state is State.FROZEN and self.is_suspended:
            account = account._replace(state=State.SUSPENDED)
        if not account.stack and (pulse := ward.pulse):
            account = account._replace(rank=pulse.rank)
        return account._replace(host=self._host, command=())
