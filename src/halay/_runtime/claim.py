"""Keeps a rank's children from taking its place. They inherit the variables that say which rank to be."""

import os
import zlib

from halay._config import Settings

# The id of the process that holds a place, and a checksum of that place.
_VARIABLE = "HALAY_CLAIM"


def claim(settings: Settings) -> None:
    if settings.placement.size > 1:
        os.environ[_VARIABLE] = f"{os.getpid()}:{_place(settings)}"


def release() -> None:
    if os.environ.get(_VARIABLE, "").startswith(f"{os.getpid()}:"):
        del os.environ[_VARIABLE]


def refuse_if_claimed(settings: Settings) -> None:
    holder, _, place = os.environ.get(_VARIABLE, "").partition(":")
    if place == _place(settings) and holder != str(os.getpid()):
        raise RuntimeError(
            f"Process {holder} has called init() as rank {settings.placement.rank}, and this child of it cannot be "
            "that rank too. A worker that multiprocessing or a data loader spawns imports the script again, so "
            'call init() under `if __name__ == "__main__":`, and pass rank() and size() to the worker.'
        )


def _place(settings: Settings) -> str:
    """A job that a rank starts has other places."""
    job = settings.launcher.name, settings.rendezvous, sorted(settings.launcher_variables.items())
    return f"{zlib.crc32(repr((job, settings.placement.rank, settings.placement.size)).encode()):x}"
