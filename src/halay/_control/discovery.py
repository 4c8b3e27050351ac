"""Finds the address at which each host of a job is reached, by trying them."""

import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from halay._config import THREAD_NAME
from halay._control.addresses import Address
from halay._control.door import ANSWER_SECONDS, CHECK_SECONDS, Check, dial, introduce
from halay._errors import UnreachableError

CONNECT_SECONDS = 4.0
# Once a host has answered at one address, how long the others may stay silent. A firewall never answers.
_STRAGGLER_SECONDS = 0.3
_ALL_PAIRS_UP_TO = 9


class Endpoint(NamedTuple):
    """A host's door, whose name is the host's number."""

    host: int
    hostname: str
    port: int
    addresses: Sequence[Address]
    leader: int = 0

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Endpoint":
        host, hostname, port, addresses, leader = fields
        return cls(host, hostname, port, [Address(*address) for address in addresses], leader)


# For each host that was probed and each of its addresses: "" if it answered, or else why not.
Findings = dict[int, dict[str, str]]


def hosts_to_probe(host: int, count: int) -> list[int]:
    """All the others in a small job. In a large one, a few at every distance, which keeps the cost near linear."""
    distances = range(1, count) if count <= _ALL_PAIRS_UP_TO else [1 << n for n in range((count - 1).bit_length())]
    return [(host + distance) % count for distance in distances]


def probe(endpoints: Iterable[Endpoint], secret: str, check: Check = bool) -> Findings:
    """Try all addresses at once."""
    changed = threading.Condition()
    attempts = {e.host: {a.ip: _Attempt(e, a.ip, secret, changed) for a in e.addresses} for e in endpoints}
    try:
        with changed:
            while not all(_is_settled(list(each.values())) for each in attempts.values()):
                changed.wait(CHECK_SECONDS)
                check()
            return {host: {ip: attempt.problem for ip, attempt in each.items()} for host, each in attempts.items()}
    finally:
        everyone = [attempt for each in attempts.values() for attempt in each.values()]
        for attempt in everyone:
            attempt.is_cancelled = True
        for attempt in everyone:
            attempt.thread.join()


def choose_addresses(endpoints: Sequence[Endpoint], findings: Sequence[Findings]) -> list[Address]:
    """The best address of each host that all its probers reached. `findings` are in the order of the hosts."""
    verdicts: list[dict[int, dict[str, str]]] = [{} for _ in endpoints]
    for prober, found in enumerate(findings):
        for host, problems in found.items():
            verdicts[host][prober] = problems
    reached = []
    for endpoint, verdict in zip(endpoints, verdicts, strict=True):
        reached.append([a for a in endpoint.addresses if not any(problems[a.ip] for problems in verdict.values())])
        if not reached[-1]:
            prober = max(verdict, key=lambda host: sum(map(bool, verdict[host].values())))
            text = describe_failure(endpoints[prober].hostname, endpoint, verdict[prober])
            raise UnreachableError(text, [endpoint.leader])
    # Gloo cannot mix the two versions of IP.
    for is_ipv6 in (reached[0][0].is_ipv6, not reached[0][0].is_ipv6):
        of_version = [[address for address in each if address.is_ipv6 == is_ipv6] for each in reached]
        if all(of_version):
            return [each[0] for each in of_version]
    raise ConnectionError(
        "Some hosts are reached only by IPv4 and others only by IPv6. Give all of them one of the two."
    )


def describe_failure(prober: str, endpoint: Endpoint, problems: Mapping[str, str]) -> str:
    tried = "; ".join(f"{a.ip} on {a.interface}: {problems[a.ip] or 'not from every host'}" for a in endpoint.addresses)
    return (
        f"{prober} cannot reach {endpoint.hostname} ({tried or 'it has no address'}). The hosts of a job need one "
        "network on which they can open TCP connections to each other, on any port. Check the firewall and "
        "--network-interface, or run `halay doctor` on the hosts."
    )


class _Attempt:
    def __init__(self, endpoint: Endpoint, ip: str, secret: str, changed: threading.Condition) -> None:
        self.problem = "no answer"
        self.is_connected = self.is_cancelled = False
        self.ended_at: float | None = None
        arguments = (endpoint, ip, secret, changed)
        self.thread = threading.Thread(target=self._run, args=arguments, name=THREAD_NAME, daemon=True)
        self.thread.start()

    def _check(self) -> None:
        if self.is_cancelled:
            raise TimeoutError

    def _run(self, endpoint: Endpoint, ip: str, secret: str, changed: threading.Condition) -> None:
        problem = ""
        try:
            with dial(ip, endpoint.port, CONNECT_SECONDS, self._check) as connection:
                self.is_connected = True
                # The kernel connects at once, but the process may be busy.
                introduce(connection, secret, str(endpoint.host), {}, ANSWER_SECONDS, self._check)
        except TimeoutError:
            problem = self.problem
        except OSError as error:
            problem = (error.strerror or str(error)).lower()
        with changed:
            self.problem, self.ended_at = problem, time.monotonic()
            changed.notify()


def _is_settled(attempts: Sequence[_Attempt]) -> bool:
    pending = [attempt for attempt in attempts if attempt.ended_at is None]
    successes = [attempt.ended_at for attempt in attempts if attempt.ended_at is not None and not attempt.problem]
    if not pending or not successes:
        return not pending
    patience = CONNECT_SECONDS if any(attempt.is_connected for attempt in pending) else _STRAGGLER_SECONDS
    return time.monotonic() - min(successes) > patience
