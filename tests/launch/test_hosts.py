import socket
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from halay._config import Placement
from halay._launch.hosts import Host, needs_no_login, parse_hosts, place
from halay._launch.job import LaunchError

pytest_plugins = ["tests.rig.fixtures"]


def ranks_by_host(text, size=None):
    return {seating.host.name: [p.rank for p in seating.placements] for seating in place(parse_hosts(text), size)}


def test_list_forms():
    assert parse_hosts("a.test,b.test,") == [Host("a.test"), Host("b.test")]
    assert parse_hosts("me@a.test:2, [::1]:2,me@corp.test@[fe80::1%eth0]") == [
        Host("a.test", 2, "me"),
        Host("::1", 2),
        Host("fe80::1%eth0", 1, "me@corp.test"),
    ]


@pytest.mark.parametrize(
    "entry", ["a:0", "a:two", "a:-1", "a:2:3", "-v", "-l@a", "a;b", "$(a)", "a b", "::1:2", "[a]", "[::1%$x]", "n[1-2]"]
)
def test_a_bad_entry_is_named(entry):
    with pytest.raises(LaunchError) as error:
        parse_hosts(f"good.test:2,{entry}")
    assert repr(entry) in str(error.value)


def test_uneven_hosts():
    a, b, c = place(parse_hosts("a.test:1,b.test:3,c.test:4,d.test:2"), 6)
    assert a.placements == [Placement(0, 6, 0, 1, 0, 3, "a.test")]
    assert b.placements == [
        Placement(1, 6, 0, 3, 1, 3, "b.test"),
        Placement(2, 6, 1, 3, 0, 2, "b.test"),
        Placement(3, 6, 2, 3, 0, 1, "b.test"),
    ]
    assert c.placements == [Placement(4, 6, 0, 2, 2, 3, "c.test"), Placement(5, 6, 1, 2, 1, 2, "c.test")]


@given(st.lists(st.tuples(st.sampled_from("abcde"), st.integers(1, 4)), min_size=1), st.data())
def test_local_and_cross_ranks_number_their_groups(entries, data):
    size = data.draw(st.integers(1, sum(slots for _, slots in entries)))
    seatings = place([Host(f"{name}.test", slots) for name, slots in entries], size)
    everyone = [placement for seating in seatings for placement in seating.placements]
    assert [(p.rank, p.size) for p in everyone] == [(rank, size) for rank in range(size)]
    for p in everyone:
        local = [other for other in everyone if other.hostname == p.hostname]
        cross = [other for other in everyone if other.local_rank == p.local_rank]
        assert (p.local_rank, p.local_size) == (local.index(p), len(local))
        assert (p.cross_rank, p.cross_size) == (cross.index(p), len(cross))


def test_names_of_one_machine_merge():
    assert ranks_by_host("a.test,b.test,me@A.test:2") == {"a.test": [0, 1, 2], "b.test": [3]}
    assert ranks_by_host("[fd00::1],[FD00:0::1]") == {"fd00::1": [0, 1]}
    own = socket.gethostname()
    assert ranks_by_host(f"localhost,a.test,127.0.0.1,[::1],{own}") == {"localhost": [0, 1, 2, 3], "a.test": [4]}
    assert place([Host("localhost", 2)], 1)[0].placements == [Placement(hostname=own)]


def test_another_port_or_user_of_this_machine_takes_a_login():
    hosts = [Host("localhost"), Host("localhost", port=2201), Host("localhost", port=2202)]
    assert [needs_no_login(seating.host) for seating in place(hosts, None)] == [True, False, False]
    assert not needs_no_login(Host("localhost", user="somebody-else"))


def test_a_host_knows_its_own_names_and_addresses(cluster):
    own = ["node2", "NODE2.test", "node2.test.", cluster.address("node2"), "127.0.1.1"]
    others = ["node1.test", "node2.other.test", "node22", cluster.address("node1"), "0.0.0.0", "10.77.0.255"]
    script = "import sys; from halay._launch.hosts import *; print(*filter(is_this_machine, sys.argv[1:]))"
    assert cluster.run([sys.executable, "-c", script, *own, *others], "node2").split() == own


@pytest.mark.parametrize(
    ("text", "size", "message"),
    [
        ("a.test:2,b.test", 5, "5 ranks, but the host list has only 3 slots.*a.test:4"),
        ("a.test:999999999", None, "the limit is 1,000,000"),
        ("a.test:12345", None, "a.test would get 12,345 ranks.*not a port"),
        ("me@a.test,you@a.test", None, "both me and you"),
    ],
)
def test_impossible_jobs_are_refused(text, size, message):
    with pytest.raises(LaunchError, match=message):
        place(parse_hosts(text), size)


@pytest.mark.slow
def test_the_largest_list_is_placed_and_a_larger_one_is_refused():
    hosts = [Host(f"n{number}.test") for number in range(100_001)]
    assert place(hosts[:-1], None)[-1].placements == [Placement(99_999, 100_000, 0, 1, 99_999, 100_000, "n99999.test")]
    with pytest.raises(LaunchError, match="100,000 hosts"):
        place(hosts, 1)
