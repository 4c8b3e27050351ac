"""A switchboard's part in finding out what the ranks are doing: it asks every agent once, however many want to know."""

import contextlib
import math
import os
import socket
import time
from collections.abc import Callable, Collection, Sequence

from halay._diagnosis import desk
from halay._diagnosis.account import Account, JobAccount, State
from halay._diagnosis.report import describe_absent
from halay._diagnosis.sockets import accept_all, desk_name, listen
from halay._launch.link import Frame, Kind, pack
from halay._launch.order import Order


def encode_job(order: Order, accounts: Sequence[Account], *, is_elastic: bool = False) -> bytes:
    job, host, pid = order.job
    return desk.encode(JobAccount(job, order.command, accounts, is_elastic or bool(order.elastic_host), host, pid))


class Inquiry:
    def __init__(self, order: Order, is_elastic: bool, to_host: Callable[[int, bytes], None]) -> None:
        # For `halay status` on the launcher's host, which may have no ranks.
        self.listener = listen(desk_name(os.urandom(8).hex()))
        self._order, self._is_elastic, self._to_host = order, is_elastic, to_host
        # By host and number: what to say of each rank if its agent does not answer.
        self._known: dict[int, dict[int, Account]] = {}
        self._departed: list[Account] = []
        self._callers: list[socket.socket] = []
        self._asking: set[int] = set()
        self._explanations: list[tuple[Collection[int], Callable[[str], None]]] = []
        self._awaited: set[int] = set()
        self._heard: list[Account] = []
        self._deadline = math.inf

    def take_callers(self) -> None:
        self._callers += accept_all(self.listener)
        self._begin()

    def explain(self, workers: Collection[int], then: Callable[[str], None]) -> None:
        """Within a few seconds, `then` gets lines that say where these are, each after a newline."""
        self._explanations.append((workers, then))
        self._begin()

    def absorb(self, host: int, frame: Frame) -> bool:
        """It sees every frame from an agent, and returns whether that was meant for it alone."""
        if frame.kind is Kind.STARTED:
            silent = Account(frame.rank, frame.fields()["host"], State.UNREACHABLE, frame.fields()["pid"])
            self._known.setdefault(host, {})[frame.rank] = silent
        elif frame.kind is Kind.EXITED:
            with contextlib.suppress(KeyError):
                silent = self._known[host].pop(frame.rank)
                if not self._is_elastic:
                    self._known[host][frame.rank] = silent._replace(state=State.EXITED, pid=None, note="has exited")
        elif frame.kind is Kind.ASK:
            self._asking.add(host)
            self._begin()
        elif frame.kind is Kind.ACCOUNTS and host in self._awaited:
            self._awaited.remove(host)
            self._heard += map(Account.from_json, frame.fields())
            self.conclude_if_due()
        return frame.kind in (Kind.ASK, Kind.ACCOUNTS)

    def drop(self, host: int) -> None:
        """The link to this host has closed."""
        accounts = self._known.pop(host, {}).values()
        if not self._is_elastic:
            self._departed += accounts
        self._awaited.discard(host)
        self.conclude_if_due()

    def conclude_if_due(self) -> None:
        if self._deadline == math.inf or (self._awaited and time.monotonic() < self._deadline):
            return
        silent = [account for host in self._awaited for account in self._known[host].values()]
        accounts = self._heard + silent + self._departed
        while self._explanations:
            workers, then = self._explanations.pop(0)
            then(describe_absent([account for account in accounts if account.number in workers]))
        encoded = encode_job(self._order, accounts, is_elastic=self._is_elastic)
        desk.answer(self._callers, encoded)
        frame = pack(Kind.ACCOUNTS, 0, encoded)
        for host in self._asking:
            self._to_host(host, frame)
        self._callers, self._asking, self._awaited, self._heard, self._deadline = [], set(), set(), [], math.inf

    def _begin(self) -> None:
        if self._deadline == math.inf and (self._callers or self._asking or self._explanations):
            self._deadline = time.monotonic() + desk.HOST_SECONDS
            self._awaited = set(self._known)
            for host in self._awaited:
                self._to_host(host, pack(Kind.ASK))
            self.conclude_if_due()
