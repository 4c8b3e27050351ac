import contextlib
import os
import socket

import pytest

from halay._control.addresses import Address
from halay._control.discovery import Endpoint, probe
from halay._control.door import Door, call
from halay._control.messages import frame

SECRET = "the job's"


@pytest.fixture
def door():
    with Door("127.0.0.1") as door:
        door.open(SECRET, "7")
        yield door


def knock(door, secret=SECRET, name="7"):
    return call("127.0.0.1", door.port, secret, name, {"member": 3})


def assert_only_a_member_gets_in(door):
    with knock(door) as ours:
        hello, theirs = door.take(30)
        with theirs:
            ours.sendall(b"first")
            theirs.settimeout(30)
            assert (hello, theirs.recv(9)) == ({"member": 3}, b"first")
    assert door.take(0) is None


@pytest.mark.parametrize(("secret", "name"), [("a guess", "7"), (SECRET, "8")])
def test_another_job_or_another_host_of_this_one_is_turned_away(door, secret, name):
    with pytest.raises(OSError):
        knock(door, secret, name)
    assert_only_a_member_gets_in(door)


def test_rubbish_and_silence_neither_crash_nor_stall_it(door):
    replayed = frame({"hello": {"member": 1}, "challenge": "00"}, f"{SECRET}/7/caller/{'00' * 16}")
    sayings = [
        b"GET / HTTP/1.0\r\n\r\n",
        b"\xff" * 4,
        bytes(4),
        b"\0\0\xff\xff" + b"[" * 99,
        os.urandom(9999),
        replayed,
    ]
    with contextlib.ExitStack() as strangers:
        for saying in [*sayings, *[b""] * 300]:
            strangers.enter_context(socket.create_connection(("127.0.0.1", door.port))).sendall(saying)
        assert_only_a_member_gets_in(door)


def test_a_caller_is_not_fooled_by_a_stranger_on_the_port(door):
    addresses = [Address("lo", ip, "127.0.0.0/8") for ip in ("127.0.0.1", "127.0.0.2")]
    findings = probe([Endpoint(host, "node", door.port, addresses) for host in (7, 8)], SECRET)
    assert findings[7] == {"127.0.0.1": "", "127.0.0.2": "connection refused"}
    assert all(findings[8].values())
