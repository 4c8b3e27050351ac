"""The name under which this rank answers `halay status` and its peers' stall reports."""

import contextlib
import os

from halay._config import Launcher, Settings, read_settings
from halay._diagnosis.presence import presence
from halay._diagnosis.sockets import Address, job_name
from halay._runtime.meeting.arrival import Arrival, job_key


def appear_on_import() -> None:
    """So that a rank which is slow to call init() can say where it is."""
    with contextlib.suppress(ValueError):  # init() reports bad settings.
        settings = read_settings()
        # Nobody waits for a lone rank, and each child that it spawns would pass for a job.
        if (settings.launcher is Launcher.HALAY or settings.placement.size > 1) and (key := _key_of(settings)):
            presence.appear(Address(job_name(key), _number_of(settings)), settings.placement.hostname)


def appear(settings: Settings, arrival: Arrival | None = None) -> None:
    """In init(). Some jobs have nothing in common that could name them until their ranks have arrived."""
    key, number = _key_of(settings), _number_of(settings)
    if not key and arrival and arrival.placement.size > 1:
        key, number = arrival.settings.secret, arrival.placement.rank
    for is_heir in (False, True) if key else ():
        presence.appear(Address(job_name(key), number, is_heir), settings.placement.hostname)


def _key_of(settings: Settings) -> str:
    if settings.launcher is Launcher.HALAY:
        return settings.rendezvous or ""
    key = job_key(settings)
    # Two jobs of one rank may well have the same MASTER_PORT, as neither opens it.
    return f"{key}/{os.getpid()}" if key and settings.placement.size == 1 else key


def _number_of(settings: Settings) -> int:
    return settings.placement.rank if settings.worker is None else settings.worker
