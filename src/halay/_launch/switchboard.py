"""The process that holds the connections to the agents of a job on other hosts. To the launcher it is one agent.

It is apart from the launcher so that it keeps up the heartbeats while that is suspended, blocked by its reader, or
inside a busy Python program. When its link to the launcher closes it hangs up, and every agent ends its ranks.
"""

import functools
import os
import shlex
import time
from collections.abc import Callable
from typing import Any

from halay._control.messages import new_secret
from halay._launch.blame import Failure, signal_name
from halay._launch.channel import Channel
from halay._launch.client import end_clients
from halay._launch.connection import Connection, HostError, Phase
from halay._launch.coordinator import Coordinator
from halay._launch.dialer import Dialer, DialError
from halay._launch.heartbeat import BEAT_SECONDS, SILENCE_SECONDS, Metronome
from halay._launch.inquiry import Inquiry
from halay._launch.job import Route, Way, list_hosts, read_route
from halay._launch.keyboard import pipe_from_input
from halay._launch.link import CHUNK_BYTES, OUTPUT_KINDS, WINDOW_BYTES, Frame, FrameReader, Kind, pack, pack_fields
from halay._launch.multiplexer import Multiplexer
from halay._launch.order import Order, read_order
from halay._launch.processes import STOP_SIGNALS, survivable_signals, watch_signals

_BACKLOG_BYTES = 1024 * 1024
_DIAL_SECONDS = 0.005
_SLOW_START_SECONDS = 8.0
# After one host has failed to start, the others get this long to fail too, so that one attempt shows them all.
_STRAGGLER_SECONDS = 0.5


def main(link: int) -> None:
    serve(link, Switchboard)


def serve(link: int, kind: "type[Switchboard]") -> None:
    reader, call, order = FrameReader(), [], None
    while data := os.read(link, 4 * CHUNK_BYTES):
        frames = reader.feed(data)
        while frames:
            frame = frames.pop(0)
            if frame.kind is Kind.CALL:
                call.append(pack(*frame))
            elif order is None:
                order = read_order(frame.fields())._replace(secret=new_secret())
            else:
                kind(Channel(link, link), reader, order, read_route(frame.fields()), call).run(frames)
                return


class Switchboard:
    def __init__(self, launcher: Channel, reader: FrameReader, order: Order, route: Route, call: list[bytes]) -> None:
        self._launcher, self._reader = launcher, reader
        self._launcher_pid = os.getppid()
        self._order, self._route, self._call = order, route, call
        self._coordinator = self._make_coordinator()
        self._multiplexer = Multiplexer()
        self._connections: dict[int, Connection] = {}  # Hosts are numbered in the order in which they are called.
        self._called = 0
        self._open: dict[int, Connection] = {}
        self._owed_credit: set[int] = set()
        self._unanswered = 0
        self._beats = 0
        self._give_up_at: float | None = None
        self._local_input = os.dup(0)
        self._input: int | None = None
        self._signals, _ = watch_signals([*STOP_SIGNALS, *survivable_signals()])
        self._multiplexer.watch(self._signals, self._read_signals)
        self._multiplexer.watch(launcher.reading, self._read_launcher)
        self._inquiry = Inquiry(order, route.elasticity is not None, self._to_host)
        self._multiplexer.watch(self._inquiry.listener.fileno(), self._inquiry.take_callers)

    def run(self, early_orders: list[Frame]) -> None:
        for frame in early_orders:
            self._coordinator.from_launcher(frame)
        try:
            self._supervise()
        except DialError as error:
            self._coordinator.abort(error.failure)
        for host in list(self._open):
            self._hang_up(host)
        end_clients(self._connections.values())
        self._coordinator.finish()
        while self._launcher.backlog:
            self._exchange(None)

    def _make_coordinator(self) -> Any:
        return Coordinator(self._route, self._order.grace_seconds, self._to_host, self._report)

    def _make_dialer(self) -> Any:
        return Dialer(self._route, self._order, self._local_input)

    def _supervise(self) -> None:
        dialer = self._make_dialer()
        metronome = Metronome()
        try:
            while self._launcher.is_open and (self._open or not dialer.is_done) and not self._is_called_off():
                if self._coordinator.is_ending:
                    dialer.give_up()
                for connection in dialer.dial(self._unanswered):
                    self._add(connection)
                self._exchange(metronome.seconds_to_beat(time.monotonic()) if dialer.is_done else _DIAL_SECONDS)
                if metronome.take_beat(time.monotonic()):
                    self._beat()
        finally:
            dialer.give_up()

    def _is_called_off(self) -> bool:
        """Whether the job ends with no rank started."""
        if self._coordinator.has_started:
            return False
        if self._give_up_at is not None:
            return time.monotonic() > self._give_up_at or all(each.phase >= Phase.READY for each in self._open.values())
        return bool(self._coordinator.is_stopping or (self._route.only_check and self._coordinator.all_are_ready))

    def _add(self, connection: Connection) -> None:
        host, self._called = self._called, self._called + 1
        self._connections[host] = self._open[host] = connection
        self._unanswered += 1
        self._multiplexer.watch(connection.channel.reading, functools.partial(self._read_agent, host))
        self._multiplexer.drain(connection.channel)
        if self._route.verbose:
            self._say(f"starting on {connection.destination.name}: {shlex.join(connection.command)}")

    def _exchange(self, seconds: float | None) -> None:
        self._multiplexer.turn(seconds)
        # A slow reader holds back the agents' output, and never their reports or heartbeats.
        while self._owed_credit and self._launcher.backlog < _BACKLOG_BYTES:
            connection = self._connections[host := self._owed_credit.pop()]
            self._to_host(host, pack_fields(Kind.CREDIT, count=connection.unacknowledged))
            connection.unacknowledged = 0

    def _to_host(self, host: int, frame: bytes) -> None:
        if (connection := self._open.get(host)) and connection.phase is not Phase.CALLING:
            self._multiplexer.send(connection.channel, frame)

    def _report(self, frame: bytes) -> None:
        self._multiplexer.send(self._launcher, frame)

    def _say(self, text: str) -> None:
        self._report(pack_fields(Kind.NOTICE, text=text))

    def _read_signals(self) -> None:
        for number in os.read(self._signals, CHUNK_BYTES):
            if number in STOP_SIGNALS:
                self._coordinator.abort(Failure(128 + number, f"the job's agent received {signal_name(number)}."))

    def _read_launcher(self) -> None:
        for frame in self._reader.feed(self._launcher.read()):
            self._coordinator.from_launcher(frame)

    def _read_agent(self, host: int) -> None:
        connection = self._connections[host]
        was_calling = connection.phase is Phase.CALLING
        try:
            frames = connection.read()
            if was_calling and connection.phase is not Phase.CALLING:
                self._unanswered -= 1
                self._send_order(host)
            for frame in frames:
                if host in self._open:
                    self._receive(host, frame)
        except HostError as error:
            failure = error.failure
            self._lose(host, lambda: failure)
        if host in self._open and not connection.channel.is_open:
            self._lose(host, connection.explain_end)

    def _send_order(self, host: int) -> None:
        for frame in (*self._call, self._order_for(host).pack()):
            self._to_host(host, frame)

    def _order_for(self, host: int) -> Order:
        destination = self._connections[host].destination
        return self._order._replace(
            placements=[self._order.placements[rank] for rank in destination.ranks],
            host_index=host,
            input=self._local_input if destination.way is Way.LOCAL else None,
        )

    def _receive(self, host: int, frame: Frame) -> None:
        if self._inquiry.absorb(host, frame):
            return
        connection = self._connections[host]
        if frame.kind in OUTPUT_KINDS:
            connection.unacknowledged += len(frame.body)
            if connection.unacknowledged >= WINDOW_BYTES // 4:
                self._owed_credit.add(host)
        elif frame.kind is Kind.READY:
            connection.phase = Phase.READY
        elif frame.kind is Kind.ABORTED and not self._coordinator.has_started:
            raise HostError(Failure(**frame.fields()))
        elif frame.kind is Kind.STARTED:
            if connection.destination.ranks[-1:] in ([], [frame.rank]):  # An elastic job plans no ranks.
                connection.phase = Phase.RUNNING
            if frame.rank == 0 and connection.destination.way not in (Way.LOCAL, Way.TASK):
                self._input = pipe_from_input(self._launcher_pid)
                self._await_input(host)
        elif frame.kind is Kind.FINISHED:
            self._hang_up(host)
        if frame.kind is Kind.MORE_INPUT:
            self._await_input(host)
        elif frame.kind is not Kind.BEAT:
            self._coordinator.from_agent(host, frame)

    def _await_input(self, host: int) -> None:
        """One piece is on its way at a time, so a rank that reads nothing holds nothing else up."""
        pipe = self._input
        assert pipe is not None

        def forward() -> None:
            self._multiplexer.forget(pipe)
            self._to_host(host, pack(Kind.STDIN, 0, os.read(pipe, CHUNK_BYTES)))

        self._multiplexer.watch(pipe, forward)

    def _beat(self) -> None:
        self._beats += 1
        self._inquiry.conclude_if_due()
        for host, connection in list(self._open.items()):
            self._to_host(host, pack(Kind.BEAT))
            connection.silence += BEAT_SECONDS
            limit = self._silence_limit(connection)
            # A child of the client may keep the connection open. What the client wrote before it left is read first.
            if connection.silence > 2 * BEAT_SECONDS and connection.has_exited:
                self._lose(host, connection.explain_end)
            elif connection.silence > limit:
                self._lose(host, functools.partial(connection.explain_silence, limit))
                connection.cut_off()
        if self._beats == _SLOW_START_SECONDS / BEAT_SECONDS and not self._coordinator.is_ending:
            self._name_the_slow()

    def _name_the_slow(self) -> None:
        """A slow login looks like one that hangs, so it gets its time. But the user learns early where to look."""
        if slow := [each for each in self._open.values() if each.phase < Phase.READY]:
            names, limit = [each.destination.name for each in slow], self._route.start_seconds
            first = f"On {names[0]}: " if len(slow) > 1 else ""
            self._say(f"still waiting for {list_hosts(names)}, for up to {limit:g} s. {first}{slow[0].explain_delay()}")

    def _silence_limit(self, connection: Connection) -> float:
        if self._coordinator.is_ending:
            return SILENCE_SECONDS
        # Until its ranks run, an agent may be waiting for a slow file system.
        return self._route.silence_seconds if connection.phase is Phase.RUNNING else self._route.start_seconds

    def _lose(self, host: int, explain: Callable[[], Failure]) -> None:
        self._coordinator.lose(host, explain)
        self._hang_up(host)
        self._give_up_at = self._give_up_at or time.monotonic() + _STRAGGLER_SECONDS

    def _hang_up(self, host: int) -> None:
        connection = self._open.pop(host)
        self._unanswered -= connection.phase is Phase.CALLING
        self._multiplexer.forget(connection.channel.reading)
        connection.hang_up()
        self._inquiry.drop(host)
