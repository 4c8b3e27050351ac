"""What the control plane costs at sizes that no test machine can run: `python -m tests.transport.simulation`.

The hub, the matcher and the leaders' tree are the real ones. Each leader is a thread, with real connections. A figure
is that of the busiest process, as the others work at the same time.
"""

import contextlib
import cProfile
import json
import pstats
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from halay._control.addresses import Address
from halay._control.hub import Hub
from halay._control.seating import Card, Seat, tree_neighbours
from halay._plan.matcher import Matcher
from halay._plan.members import Members
from halay._plan.posts import Announcement
from halay._request import Kind, Signature, pack_counts
from halay._runtime.hosts import describe_hosts
from halay._transport.between import posts
from halay._transport.between.rounds import ticket_for
from halay._transport.between.tree import Edge, Tree

RANKS_PER_HOST = 8


class Cost(NamedTuple):
    milliseconds: float
    calls: int  # Of functions: unlike the time, the same in every run.
    bytes: int


def measure(work):
    """`work` returns the bytes that it moved."""
    began = time.thread_time()
    moved = work()
    milliseconds = (time.thread_time() - began) * 1000
    with cProfile.Profile() as profile:
        work()
    return Cost(milliseconds, pstats.Stats(profile).total_calls, moved)


def card_of(rank):
    host = rank // RANKS_PER_HOST
    addresses = [
        Address("eth0", f"10.0.{host // 256}.{host % 256}", "10.0.0.0/16"),
        Address("docker0", "172.17.0.1", "172.17.0.0/16"),
    ]
    return Card(f"host {host}", f"node{host}.test", f"network {host}", 40000, addresses)


def seat_everyone(size):
    answers = []
    hub = Hub(size, lambda rank, message: answers.append(json.dumps(message)))
    requests = [json.dumps({"card": card_of(rank)._asdict(), "among": []}) for rank in range(size)]
    for rank, request in enumerate(requests):
        hub.receive(rank, json.loads(request))
    return requests, answers


def seating(size):
    return measure(lambda: sum(len(text) for texts in seat_everyone(size) for text in texts))


def choosing_addresses(size):
    reports = b""
    for answer in seat_everyone(size)[1][::RANKS_PER_HOST]:
        seat = Seat.from_json(json.loads(answer)["seat"])
        own, *others = seat.endpoints
        findings = [(other.host, {address.ip: "" for address in other.addresses}) for other in others]
        reports += json.dumps([own, seat.neighbours, findings]).encode() + b"\n"
    return measure(lambda: len(reports) + len(describe_hosts(reports)))


class CountingEdge(Edge):
    sent = 0

    def send(self, kind, body=b""):
        self.sent += len(body)
        super().send(kind, body)


class Patient:
    def until(self, is_over, neighbour):
        assert is_over(60)


def one_round(size, post_of):
    hosts = size // RANKS_PER_HOST
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.ExitStack() as stack, socket.create_server(("127.0.0.1", 0)) as listener:
        ups, downs = {}, {}
        for host in range(1, hosts):
            ups[host] = CountingEdge(
                stack.enter_context(socket.create_connection(listener.getsockname())), 0, Patient()
            )
            downs[host] = CountingEdge(stack.enter_context(listener.accept()[0]), 0, Patient())

        def lead(host):
            tree = Tree(ups.get(host), [downs[child] for child in tree_neighbours(host, hosts)[1]])
            ranks = range(host * RANKS_PER_HOST, (host + 1) * RANKS_PER_HOST)

            def work():
                table = tree.round(ticket_for(b"post"), posts.encode([*map(post_of, ranks)], ranks[0]), posts.merge)
                assert posts.decode(table, range(size))[-1] == post_of(size - 1)
                return sum(edge.sent for edge in tree.edges)

            if host:  # Only one thread at a time can be profiled, and the root is the busiest.
                return work(), work()
            return measure(work)

        with ThreadPoolExecutor(hosts) as threads:
            return next(iter(list(threads.map(lead, range(hosts)))))


def matching(size):
    """Of 20 requests, which the ranks post over two rounds in different orders."""
    requests = [Announcement(f"gradient {number}", Signature(Kind.ALLREDUCE)) for number in range(20)]
    halves = requests[:10], requests[10:]

    def work():
        matcher = Matcher(Members(tuple(range(size)), ("node",) * size))
        matches = [matcher.advance([halves[(rank + turn) % 2] for rank in range(size)]) for turn in range(2)]
        assert list(map(len, matches)) == [0, 20]
        return 0

    return measure(work)


PARTS = {
    "Seating all ranks": seating,
    "Choosing addresses": choosing_addresses,
    "A round of equal posts": lambda size: one_round(size, lambda rank: b""),
    "A round in which every rank's post differs": lambda size: one_round(size, lambda rank: pack_counts([rank])),
    "Matching 20 named requests": matching,
}

if __name__ == "__main__":
    sizes = (256, 1024, 4096)
    print("| |", " | ".join(f"{size:,} ranks" for size in sizes), "|\n|---|" + "--:|" * len(sizes))
    for name, part in PARTS.items():
        costs = map(part, sizes)
        cells = (f"{c.milliseconds:.1f} ms" + f", {c.bytes / 1024:,.1f} KiB" * bool(c.bytes) for c in costs)
        print(f"| {name} |", " | ".join(cells), "|")
