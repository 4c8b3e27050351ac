"""The launcher's decisions, against simulated workers and seeded random events."""

import collections
import random
import signal

import pytest

from halay._launch.blame import Exit, Failure
from halay._launch.elastic.director import Director
from halay._launch.elastic.discovery import Mishap, read_hosts
from halay._launch.elastic.slots import Slots
from halay._launch.hosts import Host
from halay._launch.job import Elasticity


class Process:
    """Behaves as elastic.run does, one small move at a time."""

    def __init__(self, worker):
        self.number, self.host = worker.number, worker.host
        self.inbox = collections.deque()
        self.phase, self.commit, self.generation = "starting", -1, 0
        self.peers = []
        self.is_preempted = False


class World:
    def __init__(self, seed, terms):
        self.random = random.Random(seed)
        self.now = 0.0
        self.terms = terms
        self.processes = {}
        self.killed = []
        self.changing = self.over = 0
        self.outcome = "running"
        self.director = Director(terms, self, lambda: self.now)

    def start(self, worker):
        others = [each for each in self.director.roster.workers.values() if each is not worker]
        assert (worker.host, worker.slot) not in [(each.host, each.slot) for each in others]
        self.processes[worker.number] = Process(worker)

    def kill(self, worker):
        self.killed.append(worker.number)

    def say(self, text):
        pass

    def say_where(self, text, workers):
        pass

    def end(self, failure):
        self.outcome = failure

    def send(self, worker, message):
        if "seat" in message and message["workers"][0] == worker.number:
            self.check_generation([self.processes[number] for number in message["workers"]])
        self.changing, self.over = message.get("change", self.changing), message.get("over", self.over)
        if worker.number in self.processes:
            self.processes[worker.number].inbox.append(message)

    def check_generation(self, ranked):
        assert self.terms.least <= len(ranked) <= max(self.terms.most, 2)
        assert all(process.phase == "waiting" for process in ranked)
        assert ranked[0].commit == max(process.commit for process in ranked)
        assert ranked[0].commit >= 0 or not self.director.roster.has_trained

    def hand_in_card(self, process, trouble=""):
        report = {"commit": process.commit, "trouble": trouble, "is_stalled": False, "unreachable": []}
        report |= {"call": int(process.phase != "starting"), "progress": max(0, process.commit)}
        report["is_first_call"], process.phase = process.phase == "starting", "waiting"
        self.director.hear(
            process.number, {"card": card(process, 0), "report": report, "leaving": process.is_preempted}
        )

    def exit(self, number, status):
        if self.processes.pop(number, None):
            self.director.note_exit(Exit(number, status))

    def move(self, process):
        if process.phase in ("starting", "aside"):
            self.hand_in_card(process)
        elif process.phase == "waiting" and process.inbox:
            self.read(process, process.inbox.popleft())
        elif process.phase in ("seated", "training") and self.over == process.generation:
            self.hand_in_card(process, "a peer was lost")
        elif process.phase in ("seated", "training"):
            self.run_collective(process)

    def read(self, process, message):
        if "retire" in message:
            self.exit(process.number, 0)
        elif "door" in message:
            self.director.hear(process.number, {"door": card(process, 1)})
        elif "aside" in message:
            process.phase = "aside"
        elif "seat" in message:
            process.phase, process.generation, process.peers = "seated", message["generation"], message["workers"]

    def run_collective(self, process):
        peers = [self.processes.get(number) for number in process.peers]
        if not all(peer and (peer.phase, peer.generation) == (process.phase, process.generation) for peer in peers):
            return
        is_sync, commit = process.phase == "seated", peers[0].commit
        is_interrupted = self.changing == process.generation or any(peer.is_preempted for peer in peers)
        for peer in peers:
            peer.phase, peer.commit = "training", max(commit, 0) if is_sync else commit + 1
            if is_sync:
                self.director.hear(peer.number, {"synced": True})
            elif is_interrupted:
                self.hand_in_card(peer)

    def tick(self):
        self.now += 0.1
        if self.killed:
            self.exit(self.killed.pop(), -signal.SIGKILL)
        elif self.processes:
            self.move(self.random.choice(list(self.processes.values())))
        self.director.advance()

    def disturb(self):
        """Anything that leaves one worker with the state."""
        holders = [each for each in self.director.roster.holders if not self.processes[each.number].is_preempted]
        kept = self.random.choice([each for each in holders if not each.is_surplus] or holders or [None])
        victim = self.random.choice(list(self.processes.values()) or [None])
        event = self.random.choice(["kill", "preempt", "host", "offer", "offer"])
        if event == "offer":
            self.director.offer({host: self.random.randint(1, 3) for host in self.random.sample("abcd", 2)})
        elif kept is None or kept.is_surplus or victim.number == kept.number:
            return
        elif event == "kill":
            self.exit(victim.number, -signal.SIGKILL)
        elif event == "preempt" and victim.phase == "training":
            victim.is_preempted = True
        elif event == "host" and victim.host != kept.host:
            self.processes = {number: each for number, each in self.processes.items() if each.host != victim.host}
            self.director.lose_host(victim.host, Failure(1, "lost"))


def card(process, port):
    addresses = [["eth0", f"10.0.0.{ord(process.host)}", "10.0.0.0/24"]] * port
    return {
        "host": process.host,
        "hostname": process.host,
        "network": process.host,
        "port": port,
        "addresses": addresses,
    }


@pytest.mark.parametrize("seed", range(30))
def test_after_any_events_the_job_trains_on_all_that_is_offered(seed):
    world = World(seed, Elasticity(2, 1 + seed % 2, 3 + seed % 3, script="x", cooldown=(1, 2)))
    world.director.offer({"a": 2, "b": 1})
    for _ in range(1500):
        world.tick()
        if world.random.random() < 0.02:
            world.disturb()
    world.director.offer({"c": 2, "e": 2})
    for _ in range(1000):
        world.tick()
    assert world.outcome == "running"
    assert len(world.processes) == min(4, world.terms.most)
    assert {(each.phase, each.host in "ce") for each in world.processes.values()} == {("training", True)}
    assert min(each.commit for each in world.processes.values()) > 0


def run_for(world, ticks):
    for _ in range(ticks):
        world.tick()


def test_a_withdrawal_that_is_taken_back_causes_no_endless_resets():
    world = World(0, Elasticity(2, 1, 2, script="x"))
    world.director.offer({"a": 2, "b": 1})
    run_for(world, 100)
    for slots in (1, 2):
        world.director.offer({"a": slots, "b": 1})
        world.director.advance()
    run_for(world, 500)
    assert world.director.roster.generation == 2 and sorted(world.processes) == [0, 1]


def test_a_host_that_never_answers_does_not_hold_up_the_start():
    world = World(0, Elasticity(3, 2, 3, cooldown=(0, 0)))
    world.director.offer({"a": 2, "b": 1})
    for _ in range(300):
        world.director.advance()
        world.processes = {number: each for number, each in world.processes.items() if each.host == "a"}
        if world.random.random() < 0.05:
            world.director.lose_host("b", Failure(1, "lost"))
            world.now += 10
        world.move(world.random.choice(list(world.processes.values())))
    assert world.director.roster.generation == 1 and world.processes[0].commit > 0


def test_the_cool_down_doubles_up_to_its_limit():
    slots, now, waits = Slots((10, 35)), 0, []
    slots.offer({"a": 1})
    for _ in range(4):
        slots.block(*slots.take(1)[0], now)
        waits.append(next(seconds for seconds in range(100) if slots.free(now + seconds)))
        now += waits[-1]
    assert waits == [10, 20, 35, 35]


def test_a_slot_whose_workers_never_join_is_given_up():
    slots = Slots((0, 0))
    slots.offer({"a": 1})
    for _ in range(3):
        assert slots.free(0) == 1
        slots.block(*slots.take(1)[0], 0, is_false_start=True)
    assert slots.free(1e9) == 0 and not slots.will_free_any()


@pytest.mark.parametrize("is_withdrawn_first", [False, True])
def test_a_dead_worker_s_withdrawn_slot_can_be_offered_again(is_withdrawn_first):
    slots = Slots(None)
    slots.offer({"a": 3})
    slots.take(3)
    steps = [lambda: slots.block("a", 0, 0), lambda: slots.offer({"a": 2})]
    for step in reversed(steps) if is_withdrawn_first else steps:
        step()
    assert slots.free(0) == 0
    slots.offer({"a": 3})
    assert slots.take(5) == [("a", 0)]


def test_what_a_discovery_script_may_print():
    output = "a.test:2\r\n\n# spare\n me@b.test \n[2001:db8::1]\na.test:2\nc.test:0\n"
    assert read_hosts(output, 4) == [
        Host("a.test", 2),
        Host("b.test", 4, "me"),
        Host("2001:db8::1", 4),
        Host("c.test", 0),
    ]
    assert isinstance(read_hosts("a.test slots", 1), Mishap) and isinstance(read_hosts("\n", 1), Mishap)
