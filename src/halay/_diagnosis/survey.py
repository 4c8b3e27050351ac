"""Asks the ranks of this host what they are doing. It takes two seconds at most, whatever state they are in."""

import contextlib
import json
import select
import socket
import time
from collections.abc import Iterable

from halay._diagnosis import stacks
from halay._diagnosis.account import Account, State
from halay._diagnosis.pulse import DUMP, ENDED, RANK, could_answer_later, is_stopped, lacks_descriptors, read_rank
from halay._diagnosis.sockets import Address, Peer, connect

_ANSWER_SECONDS = 1.0
SURVEY_SECONDS = 2 * _ANSWER_SECONDS
_PACKET_BYTES = 128 * 1024


def survey(job: str, numbers: Iterable[int], host: str) -> dict[int, Account]:
    """A rank that has not imported Halay, or has exited, is left out."""
    with contextlib.ExitStack() as connections:
        peers: dict[Address, Peer] = {}
        for address, peer in filter(None, (_call(job, number, {}) for number in numbers)):
            connections.enter_context(peer.socket)
            peers[address] = peer
        stopped = {address for address, peer in peers.items() if is_stopped(peer.pid)}
        voices = {address: peer.socket for address, peer in peers.items() if address not in stopped}
        answers = _collect(voices)

        pulses = {}
        for address in voices.keys() - answers.keys():
            if pulse := connect(address.pulse):
                pulses[address] = connections.enter_context(pulse.socket)
                _send(pulse.socket, DUMP)
        dumps = _collect(pulses)
        answers |= _collect({address: voices[address] for address in pulses}, seconds=0)

    accounts = {}
    for address, (_, pid) in peers.items():
        silent = Account(address.number, host, State.FROZEN, pid or None)
        if answers.get(address):
            accounts[address.number] = Account.from_json(json.loads(answers[address]))
        elif lacks_descriptors(pid):
            accounts[address.number] = silent._replace(state=State.BUSY, note="has run out of file descriptors")
        elif dumps.get(address):
            accounts[address.number] = _from_dump(silent, dumps[address])
        elif address in stopped or (address in pulses and address not in dumps):
            is_starved = address not in stopped and could_answer_later(pid)
            accounts[address.number] = silent._replace(state=State.STARVED) if is_starved else silent
    return accounts


def announce_freeze(job: str, numbers: Iterable[int], frozen: int, *, waits: bool = False) -> None:
    """Have these ranks fail their calls that need the frozen one. Each hangs up when it has."""
    with contextlib.ExitStack() as connections, contextlib.suppress(OSError):  # Out of descriptors.
        called = filter(None, (_call(job, number, {"frozen": frozen}) for number in numbers))
        told = {address: connections.enter_context(peer.socket) for address, peer in called}
        _collect(told, _ANSWER_SECONDS * waits)


def _from_dump(silent: Account, answer: bytes) -> Account:
    threads = stacks.read_threads(answer[RANK.size :])
    has_ended = stacks.has_script_ended(threads) or RANK.unpack_from(answer)[0] == ENDED
    state = State.FINISHED if has_ended else State.BUSY
    return silent._replace(state=state, rank=read_rank(answer), stack=stacks.locate(threads))


def _call(job: str, number: int, request: dict[str, int]) -> tuple[Address, Peer] | None:
    for address in (Address(job, number, is_heir=True), Address(job, number)):
        if peer := connect(address.voice):
            _send(peer.socket, json.dumps(request).encode())
            return address, peer
    return None


def _send(connection: socket.socket, packet: bytes) -> None:
    with contextlib.suppress(OSError):  # The hang-up is seen by the next read.
        connection.send(packet, socket.MSG_NOSIGNAL)


def _collect(connections: dict[Address, socket.socket], seconds: float = _ANSWER_SECONDS) -> dict[Address, bytes]:
    """One packet from each that answers in time. It is empty after a hang-up."""
    poller, awaited, packets = select.poll(), {}, {}
    for address, connection in connections.items():
        poller.register(connection, select.POLLIN)
        awaited[connection.fileno()] = address
    deadline = time.monotonic() + seconds
    while awaited and (ready := poller.poll(max(0.0, deadline - time.monotonic()) * 1000)):
        for descriptor, _ in ready:
            poller.unregister(descriptor)
            address = awaited.pop(descriptor)
            packets[address] = b""
            with contextlib.suppress(OSError):
                packets[address] = connections[address].recv(_PACKET_BYTES)
    return packets
