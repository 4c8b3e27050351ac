"""Stops a script that computes with another framework, which `--shard` would only repeat on every rank."""

import sys
from types import ModuleType
from typing import Any, NoReturn

from halay._auto.imports import when_imported
from halay._auto.ledger import ledger

_COMPILED = "/jax/core/compile/backend_compile_duration"


def refuse_model(framework: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    """In place of a function that only a model of that framework calls."""
    raise RuntimeError(
        f"--shard spreads only PyTorch models, but this script has a {framework} model. Start it with --auto, which "
        "splits each batch and keeps a whole copy of the model on every rank."
    )


def watch_for_jax() -> None:
    """An import proves nothing, since libraries import JAX just because it is there."""
    when_imported("jax", _listen)


def _listen(jax: ModuleType) -> None:
    jax.monitoring.register_event_duration_secs_listener(_when_timed)


def _when_timed(event: str, seconds: float, **details: Any) -> None:
    if event != _COMPILED:
        return
    stores = sys.modules.get("halay._auto.shard.store")
    if not (stores and stores.living):
        raise RuntimeError(
            "--shard spreads only PyTorch models, but this script computes with JAX. Start it without --shard, and "
            "spread its arrays with jax.sharding. If it has a PyTorch model too, build that before it first uses JAX."
        )
    ledger.remark("Not spread: what the script computes with JAX. Every rank computes all of that.")
