"""Layers that keep part of what they have learnt outside their variables."""

import warnings
import zlib
from collections.abc import Iterable
from typing import Any

from halay._errors import list_ranks
from halay._keras import _compat
from halay._keras.backend import Backend


def renew_statistics(models: Iterable[Any], backend: Backend) -> None:
    """After the weights were assigned. A Normalization computes with a copy of them, and so do compiled steps."""
    for model in models:
        layers = [layer for layer in _layers(model, backend) if isinstance(layer, backend.keras.layers.Normalization)]
        if adapted := [layer for layer in layers if layer.weights]:
            for layer in adapted:
                layer.finalize_state()
            for step in ("train", "test", "predict"):
                if getattr(model, f"{step}_function", None) is not None:
                    getattr(model, f"make_{step}_function")(force=True)


def compare_vocabularies(models: Iterable[Any], backend: Backend) -> None:
    """They are not sent, since a data pipeline may have captured the old tables."""
    layers = [layer for model in models for layer in _layers(model, backend) if hasattr(layer, "get_vocabulary")]
    if not layers:
        return
    checksums = backend.gather(list(map(_checksum, layers)))
    for layer, theirs in zip(layers, zip(*checksums, strict=False), strict=False):
        if others := [rank for rank, checksum in enumerate(theirs) if checksum != theirs[0]]:
            warnings.warn(
                f'The layer "{layer.name}" has another vocabulary on {list_ranks(others)} than on rank 0, so the same '
                "weights stand for different tokens. Call adapt() with the same data on every rank.",
                stacklevel=1,
            )


def _checksum(layer: Any) -> int | None:
    try:
        vocabulary = layer.get_vocabulary()
    except Exception:  # As for a token that is not UTF-8. The layer works all the same, and only a warning is at stake.
        return None
    return zlib.crc32(repr(vocabulary).encode())


def _layers(model: Any, backend: Backend) -> list[Any]:
    """None in a session's graph, where statistics are read from the variables in each run and nothing adapts."""
    is_layer = isinstance(model, backend.keras.layers.Layer)
    return _compat.layers_of(model) if is_layer and not backend.is_in_session() else []
