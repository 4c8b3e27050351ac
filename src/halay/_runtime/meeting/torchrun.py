"""Seats through torch's store at MASTER_ADDR and MASTER_PORT, which the script's own process group may share."""

import functools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from halay._config import Settings
from halay._control.patience import StartWatch
from halay._control.seating import Card, Seat
from halay._importing import require
from halay._runtime.meeting import store

_LONGEST_CONNECT_SECONDS = 24 * 3600


def take_seat(settings: Settings, members: Sequence[int], card: Card) -> Seat:
    variables = settings.launcher_variables
    is_server = settings.placement.rank == 0 and variables.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    seconds = min(settings.start.fail_after, _LONGEST_CONNECT_SECONDS)
    opened = _open_store(variables["MASTER_ADDR"], int(variables["MASTER_PORT"]), is_server, seconds)
    return store.take_seat(opened, settings.placement.rank, members, card, StartWatch(settings, "init()"))


@functools.cache  # A server must stay up for as long as another rank may read from it.
def _open_store(host: str, port: int, is_server: bool, seconds: float) -> Any:
    require("torch", "With RANK, WORLD_SIZE and MASTER_ADDR set, Halay", oldest="2.4")  # For the store's `check`.
    from torch.distributed import TCPStore  # type: ignore[attr-defined, unused-ignore]

    timeout = timedelta(seconds=seconds)
    return TCPStore(host, port, None, is_server, timeout, wait_for_workers=False, multi_tenant=True)
