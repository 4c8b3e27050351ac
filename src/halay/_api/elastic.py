"""Elastic training, which is not supported yet."""

from typing import NoReturn


def refuse_elastic(name: str) -> NoReturn:
    """The `__getattr__` of each binding's `elastic` module."""
    if name == "run" or name.endswith(("State", "Sampler", "Callback")):
        raise NotImplementedError(
            f"Elastic training (elastic.{name}) is not supported yet. Run the job at a fixed size, without it."
        )
    raise AttributeError(f"the elastic module has no attribute {name!r}")
