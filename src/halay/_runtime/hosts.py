"""Connects the hosts of a process set: first their leaders' tree, and then the network for their data.

A job on one host never imports it.
"""

import contextlib
import functools
import importlib
import json
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from halay._control.addresses import Address
from halay._control.discovery import Endpoint, Findings, choose_addresses, describe_failure, probe
from halay._control.door import ANSWER_SECONDS, CHECK_SECONDS, Check, Door, call
from halay._control.seating import Seat, tree_neighbours
from halay._errors import HorovodInternalError, UnreachableError
from halay._runtime.job_hosts import JobHosts
from halay._runtime.meeting import mpi
from halay._runtime.meeting.arrival import Arrival
from halay._transport import mpi_library
from halay._transport.between.network import Network
from halay._transport.between.transport import BetweenHosts, Neighbour
from halay._transport.interface import Cause, Fault
from halay._transport.silence import DOUBT_SECONDS

_PURPOSES = ("rounds", "alarms")


def connect_job(transport: BetweenHosts, arrival: Arrival, seat: Seat, door: Door | None) -> JobHosts:
    """For the set of all ranks. It also finds out where each host can be reached."""
    secret, post = arrival.settings.secret, ""
    check = functools.partial(_raise_first, transport.fault)
    if seat.endpoints:
        assert door is not None
        own, *others = seat.endpoints
        door.open(secret, str(seat.host))
        findings = probe(others, secret, check)
        parent_host, children = tree_neighbours(seat.host, seat.host_count)
        parent = None
        for other in others:
            reached = [ip for ip, problem in findings[other.host].items() if not problem]
            if not reached:
                _accuse(describe_failure(own.hostname, other, findings[other.host]), other.leader, check)
            if other.host == parent_host:
                parent = (other.leader, reached[0], other.port, str(other.host))
        _link(transport, arrival, own.leader, door, parent, len(children), check)
        post = json.dumps([own, seat.neighbours, list(findings.items())]) + "\n"

    answer = json.loads(transport.confer(post.encode(), describe_hosts))
    if isinstance(answer, dict):
        raise UnreachableError(**answer)
    hosts = JobHosts(answer[0], [Address(*address) for address in answer[1]], answer[2])
    address = hosts.addresses[seat.host]
    # NCCL would otherwise take the first interface that it sees.
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={address.interface}")
    leaders = [ranks[0] for ranks in hosts.ranks]
    if arrival.settings.worker is not None and not seat.endpoints:
        # Any worker may have to take its leader's place, and the import would add seconds to that recovery.
        with contextlib.suppress(ImportError):
            importlib.import_module("halay._transport.between.gloo")
    try:
        transport.start(hosts.ranks, functools.partial(_connect_network, arrival, leaders, address.ip))
    except Fault as fault:
        cause, rank = fault.args
        if cause != Cause.UNREACHABLE:
            raise
        raise UnreachableError(
            f"init(): rank {rank} ({hosts.names[hosts.host_of[rank]]}) could not be reached over the network while the "
            "hosts connected. Check the firewall, or run `halay doctor` on the hosts.",
            [rank],
        ) from None
    return hosts


def connect_subset(
    transport: BetweenHosts,
    arrival: Arrival,
    hosts: JobHosts,
    ranks: Sequence[int],
    door: Door | None,
    ports: Mapping[int, int],
    job_fault: Callable[[], tuple[int, int] | None],
) -> None:
    """Leaders have a `door`. `ports` has those of all the leaders' doors, by rank."""
    rank, groups = arrival.placement.rank, hosts.group(ranks)
    leaders = [ranks[members[0]] for members in groups]

    def fault_in_job() -> tuple[int, int] | None:
        fault = job_fault()
        return (fault[0], ranks.index(fault[1])) if fault and fault[1] in ranks else None

    if door is not None:
        door.open(arrival.settings.secret, f"rank {rank}")
        above, children = tree_neighbours(leaders.index(rank), len(leaders))
        parent = None
        if above is not None:
            parent = (groups[above][0], hosts.ip_of(leaders[above]), ports[leaders[above]], f"rank {leaders[above]}")
        check = functools.partial(_raise_first, transport.fault, fault_in_job)
        try:
            _link(transport, arrival, ranks.index(rank), door, parent, len(children), check)
        except UnreachableError as error:  # As in any other call on a job that is up.
            raise HorovodInternalError(str(error)) from None
    transport.start(groups, functools.partial(_connect_network, arrival, leaders, hosts.ip_of(rank)))


def _link(
    transport: BetweenHosts,
    arrival: Arrival,
    me: int,
    door: Door,
    parent: tuple[int, str, int, str] | None,
    child_count: int,
    check: Check,
) -> None:
    """`parent` is its leader, and the address, port and name of its door."""
    hostname = arrival.placement.hostname
    with contextlib.ExitStack() as connections:
        above = None
        if parent is not None:
            member, ip, port, name = parent
            hellos = [{"member": me, "for": purpose} for purpose in _PURPOSES]
            call_parent = functools.partial(call, ip, port, arrival.settings.secret, name, check=check)
            try:
                pair = [connections.enter_context(call_parent(hello)) for hello in hellos]
            except OSError as error:
                _accuse(f"{hostname} cannot connect to {ip}, port {port}: {error}", member, check)
            above = Neighbour(member, *pair)

        below: dict[tuple[int, str], socket.socket] = {}
        deadline = time.monotonic() + 2 * ANSWER_SECONDS
        while len(below) < child_count * len(_PURPOSES):
            check()
            if caller := door.take(CHECK_SECONDS):
                below[caller[0]["member"], caller[0]["for"]] = connections.enter_context(caller[1])
            elif time.monotonic() > deadline:
                raise HorovodInternalError(
                    f"Not all the hosts that should connect to {hostname} have. Their own errors say why."
                )
        children = [Neighbour(m, *(below[m, purpose] for purpose in _PURPOSES)) for m in sorted({m for m, _ in below})]
        transport.link(above, children, arrival.settings.unreachable_seconds)
        connections.pop_all()


def _raise_first(*faults: Callable[[], tuple[int, int] | None]) -> None:
    for look in faults:
        if fault := look():
            raise Fault(*fault)


def _accuse(text: str, member: int, check: Check) -> NoReturn:
    deadline = time.monotonic() + DOUBT_SECONDS
    while time.monotonic() < deadline:
        check()
        time.sleep(CHECK_SECONDS)
    raise UnreachableError(text, [member]) from None


def describe_hosts(posts: bytes) -> bytes:
    """At the first host: every host's name, address and ranks, or else the fields of an error."""
    doors, ranks, found = zip(*map(json.loads, posts.splitlines()), strict=True)
    endpoints = [Endpoint.from_json(fields) for fields in doors]
    findings: list[Findings] = [dict(pairs) for pairs in found]
    try:
        return json.dumps([[e.hostname for e in endpoints], choose_addresses(endpoints, findings), ranks]).encode()
    except ConnectionError as error:
        return json.dumps({"text": str(error), "ranks": getattr(error, "ranks", [])}).encode()


def _connect_network(
    arrival: Arrival, leaders: Sequence[int], ip: str, exchange: Callable[[bytes], list[bytes]]
) -> Network:
    if arrival.communicator is not None and arrival.settings.uses_mpi:
        from halay._transport.between.mpi import Mpi

        if not mpi_library.has_threads():
            raise RuntimeError(
                "MPI was started without support for threads, which Halay needs between hosts. Leave "
                "mpi4py.rc.thread_level unchanged, or set HOROVOD_CPU_OPERATIONS=gloo."
            )
        exchange(b"")  # MPI's wait for a leader that has failed would have no end.
        return Mpi(mpi.subset(arrival.communicator, leaders))
    try:
        from halay._transport.between.gloo import Gloo
    except ImportError as error:
        raise ImportError(
            f"Between hosts Halay uses the Gloo that comes with PyTorch, which {arrival.placement.hostname} cannot "
            f'import ({error}). Install it on every host, as Halay\'s "gloo" extra does, or start the job with --mpi.'
        ) from error
    return Gloo(leaders.index(arrival.placement.rank), len(leaders), ip, arrival.settings.unreachable_seconds, exchange)
