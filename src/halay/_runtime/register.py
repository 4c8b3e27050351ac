"""This process's open engines, for a timeline that may start at any time."""

import os
from collections.abc import Callable

from halay._config import Settings
from halay._engine.engine import Engine


class Register:
    def __init__(self) -> None:
        self.engines: dict[Engine, str] = {}  # With the names of their sets.
        self.on_change: Callable[[], object] = lambda: None
        self.wants_timeline = False  # An earlier generation of this elastic job had one.

    def add(self, engine: Engine, name: str) -> None:
        self.engines[engine] = name
        self.on_change()

    def remove(self, engine: Engine) -> None:
        """Once it is closed, so that the failures of its calls are recorded."""
        if self.engines.pop(engine, None):
            self.on_change()

    def has_timeline(self, settings: Settings) -> bool:
        """Only rank 0's answer counts, as mpirun may not pass the variable on."""
        return self.wants_timeline or bool(settings.timing.timeline)


register = Register()
os.register_at_fork(after_in_child=register.engines.clear)
