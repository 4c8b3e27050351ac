"""The leaders' tree, with a thread for each leader."""

import contextlib
import random
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from halay._transport.between.rounds import ticket_for
from halay._transport.between.tree import Edge, Tree
from tests.transport.simulation import Patient

PARENTS = {1: 0, 2: 1, 3: 2, 4: 2, 5: 0, 6: 5}


@pytest.fixture
def trees():
    with contextlib.ExitStack() as stack, socket.create_server(("127.0.0.1", 0)) as listener:
        ups, downs = {}, {}
        for host in PARENTS:
            ups[host] = Edge(stack.enter_context(socket.create_connection(listener.getsockname())), 0, Patient())
            downs[host] = Edge(stack.enter_context(listener.accept()[0]), 0, Patient())
        yield [Tree(ups.get(host), [downs[c] for c in PARENTS if PARENTS[c] == host]) for host in range(7)]


def listen(tree):
    while not tree.is_round_open():
        assert select.select([edge.connection for edge in tree.edges], [], [], 20)[0], "nothing woke it"


def test_any_leader_wakes_all_and_a_different_ticket_voids_the_round(trees):
    def lead(host):
        shared, own = random.Random(1), random.Random(host)
        for edge in trees[host].edges:  # Gives messages time to arrive between two looks.
            edge.peek = lambda peek=edge.peek: time.sleep(own.random() / 1000) or peek()
        for _ in range(150):
            opener, dissenter = shared.randrange(7), shared.randrange(21)
            if host != opener:
                listen(trees[host])
            elif own.random() < 0.5:  # It listens for a moment, and then has a request of its own.
                trees[host].is_round_open()
            answer = trees[host].round(ticket_for(b"other" if host == dissenter else b"same"), bytes([host]))
            assert answer == (None if dissenter < 7 else bytes(range(7)))

    with ThreadPoolExecutor(7) as threads:
        list(threads.map(lead, range(7)))
