"""The parts of an engine with which native/shortcut.c drives its process set."""

from collections.abc import Callable
from typing import Any, NamedTuple

from halay._engine.operation import Operation
from halay._engine.rounds import Rounds
from halay._engine.wheel import Claim
from halay._transport.interface import Transport


class Controls(NamedTuple):
    # Only shared memory has shortcuts.
    transport: Transport
    holder: dict[int, Claim]
    unfinished: dict[Operation, None]
    names_in_flight: dict[Any, Operation]
    # The core's own, by a key that it makes.
    recipes: dict[bytes, object]
    rounds: Rounds
    ring: Callable[[], None]
