"""What is to be checked, and what was found."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from halay._control.addresses import Address
from halay._control.discovery import Endpoint, Findings
from halay._doctor.facts import Facts
from halay._launch.job import Destination


class Expectations(NamedTuple):
    python: str
    folder: str
    script: str | None = None
    script_digest: str = ""  # That of this machine's copy, if it has one.
    interfaces: tuple[str, ...] = ()


class Problem(NamedTuple):
    check: str
    text: str  # The cause and the fix.
    stops_a_job: bool = True


class Stream(NamedTuple):
    source: str
    bits_a_second: float


@dataclass(eq=False)
class Chart:
    """One host's. A field stays empty if its check was not reached."""

    host: Destination
    greeting: dict[str, Any] | None = None
    facts: Facts | None = None
    endpoint: Endpoint | None = None
    findings: Findings | None = None
    address: Address | None = None
    stream: Stream | None = None
    problems: list[Problem] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.host.name} port {self.host.port}" if self.host.port else self.host.name
