"""Elastic training, which is not supported yet."""

from typing import NoReturn


def __getattr__(name: str) -> NoReturn:
    if name in ("run", "TorchState", "ElasticSampler"):
        raise NotImplementedError(
            f"Elastic training (elastic.{name}) is not supported yet. Run the job at a fixed size, without it."
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
