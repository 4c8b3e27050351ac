"""What the agents of many hosts are told, without any host."""

import signal

from halay._config import Placement
from halay._launch.blame import Exit, Failure, find_failure
from halay._launch.coordinator import Coordinator
from halay._launch.heartbeat import BEAT_SECONDS, Metronome
from halay._launch.job import Destination, Route, Way
from halay._launch.link import FrameReader, Kind, pack_fields

LOST = Failure(1, "lost the host")


def frame(data):
    return FrameReader().feed(data)[0]


class Simulation:
    def __init__(self, hosts):
        self.hosts, self.sent, self.reported = hosts, [], []
        route = Route([Destination(f"n{n}", Way.SSH, [n]) for n in range(hosts)], None, None, 30, 3)
        self.coordinator = Coordinator(route, 3, lambda _, data: self.sent.append(frame(data).kind), self._report)

    def _report(self, data):
        self.reported.append(frame(data))

    def get_ready(self, hosts):
        for host in hosts:
            card = {"network": host, "door": 1, "addresses": [["eth0", f"10.0.{host // 250}.{host % 250}", "10/8"]]}
            self.coordinator.from_agent(host, frame(pack_fields(Kind.READY, port=1, **card)))
        for host in range(self.hosts) if Kind.PROBE in self.sent else ():
            self.coordinator.from_agent(host, frame(pack_fields(Kind.FOUND, findings=[])))
        return self

    def exit(self, *fields):
        self.coordinator.from_agent(fields[0], frame(pack_fields(Kind.EXITED, fields[0], **Exit(*fields)._asdict())))

    def verdict(self):
        self.coordinator.finish()
        exits = [Exit(**each.fields()) for each in self.reported if each.kind is Kind.EXITED]
        aborted = [Failure(**each.fields()) for each in self.reported if each.kind is Kind.ABORTED]
        return find_failure(exits, [Placement(rank) for rank in range(self.hosts)], {}, *aborted)


def test_ranks_start_only_when_every_host_is_ready_and_the_launcher_is_awake():
    job = Simulation(2).get_ready([0])
    job.coordinator.from_launcher(frame(pack_fields(Kind.SIGNAL, number=signal.SIGSTOP)))
    assert Kind.START not in job.get_ready([1]).sent
    job.coordinator.from_launcher(frame(pack_fields(Kind.SIGNAL, number=signal.SIGCONT)))
    assert job.sent.count(Kind.START) == 2


def test_a_thousand_failures_cost_one_message_a_host():
    job = Simulation(1000).get_ready(range(1000))
    for rank in range(1000):
        job.exit(rank, 1, 999 if rank < 999 else None)
    assert job.sent == [Kind.PROBE] * 1000 + [Kind.START] * 1000 + [Kind.FAILED] * 1000


def test_a_lost_host_is_blamed_for_the_failures_that_it_causes():
    noticed_first = Simulation(2).get_ready(range(2))
    noticed_first.coordinator.lose(1, lambda: LOST)
    noticed_first.exit(0, 5)
    noticed_last = Simulation(2).get_ready(range(2))
    noticed_last.exit(0, 5, 1)
    noticed_last.coordinator.lose(1, lambda: LOST)
    assert noticed_first.verdict() == noticed_last.verdict() == LOST


def test_a_lost_host_does_not_hide_an_earlier_failure():
    job = Simulation(2).get_ready(range(2))
    job.exit(0, 5)
    job.coordinator.lose(1, lambda: LOST)
    assert job.verdict().code == 5


def test_a_process_that_was_frozen_counts_one_beat_for_all_that_time():
    metronome = Metronome()
    assert [metronome.take_beat(now) for now in (10, 10.1, 10 + BEAT_SECONDS, 99, 99.1)] == [1, 0, 1, 1, 0]
