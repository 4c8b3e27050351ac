"""Seats from the program that this rank lives in, as a worker of `RayExecutor` does."""

import os
from collections.abc import Callable, Sequence

from halay._config import RAY_JOB_VARIABLE, Settings
from halay._control.seating import Card, Seat

Usher = Callable[[Settings, Sequence[int], Card], Seat]

_ushers: dict[int, Usher] = {}  # By process, so that a forked child has none.


def appoint(usher: Usher) -> None:
    _ushers[os.getpid()] = usher


def take_seat(settings: Settings, among: Sequence[int], card: Card) -> Seat:
    if os.getpid() not in _ushers:
        raise RuntimeError(
            "init() was called in a child process of a RayExecutor's worker, but only the worker itself is a rank. "
            f"Call it there, or unset {RAY_JOB_VARIABLE}, HOROVOD_RANK and HOROVOD_SIZE to run the child alone."
        )
    return _ushers[os.getpid()](settings, among, card)
