"""Before any rank starts, the agents try each other's addresses as ranks do in init().

A script's own `torch.distributed` must be told one that works, and it reads its variables before Halay has a say.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from halay._config import read_interfaces
from halay._control.addresses import Address, network_identity, own_addresses, rank_candidates
from halay._control.discovery import Endpoint, Findings, choose_addresses, hosts_to_probe, probe
from halay._control.door import Door
from halay._launch.link import Frame, Kind, pack_fields
from halay._launch.order import Order
from halay._launch.torchrun import Site


class Scout:
    """An agent's part. Its door is open until the ranks start."""

    def __init__(self, order: Order) -> None:
        assert order.secret is not None
        self._secret = order.secret
        addresses = own_addresses(read_interfaces(order.environment))
        self._door = Door()
        self._door.open(self._secret, str(order.host_index))
        self.card = {"network": network_identity(), "door": self._door.port, "addresses": addresses}

    def probe(self, frame: Frame, post: Callable[[bytes], None]) -> None:
        """In a thread, because an address may keep it waiting for longer than the heartbeats can."""
        endpoints = [Endpoint.from_json(each) for each in frame.fields()["endpoints"]]

        def work() -> None:
            findings = {each.host: {address.ip: "not tried" for address in each.addresses} for each in endpoints}
            try:
                findings = probe(endpoints, self._secret)
            finally:
                post(pack_fields(Kind.FOUND, findings=list(findings.items())))

        threading.Thread(target=work, daemon=True).start()

    def close(self) -> None:
        self._door.__exit__()


class Scouting:
    """The coordinator's part. It does no I/O."""

    def __init__(self, names: Sequence[str], cards: Sequence[Mapping[str, Any]]) -> None:
        self._cards = cards
        candidates = rank_candidates([(card["network"], [Address(*a) for a in card["addresses"]]) for card in cards])
        self._endpoints = [Endpoint(n, names[n], card["door"], candidates[n]) for n, card in enumerate(cards)]
        self._findings: dict[int, Findings] = {}

    @property
    def is_complete(self) -> bool:
        return len(self._findings) == len(self._cards)

    def errand_for(self, host: int) -> bytes:
        others = hosts_to_probe(host, len(self._cards))
        return pack_fields(Kind.PROBE, endpoints=[self._endpoints[other] for other in others])

    def note(self, host: int, frame: Frame) -> None:
        self._findings[host] = dict(frame.fields()["findings"])

    def conclude(self) -> tuple[list[Site], str]:
        """Each host's site, and why these are only guesses if they are. The job may need no network, so it goes on."""
        problem = ""
        try:
            chosen = choose_addresses(self._endpoints, [findings for _, findings in sorted(self._findings.items())])
        except ConnectionError as error:
            problem = str(error)
            chosen = [each.addresses[0] if each.addresses else Address("", "", "") for each in self._endpoints]
        places = zip(chosen, self._cards, self._endpoints, strict=True)
        return [Site(card["port"], at.ip or each.hostname, at.interface) for at, card, each in places], problem
