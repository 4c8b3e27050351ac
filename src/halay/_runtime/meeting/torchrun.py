"""Seats through torch's store at MASTER_ADDR and MASTER_PORT, which the script's own process group may share."""

import functools
import hashlib
import json
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from halay._config import Settings
from halay._control.patience import StartWatch
from halay._control.seating import Card, Seat, arrange
from halay._errors import list_ranks

_LONGEST_CONNECT_SECONDS = 24 * 3600
_PAUSE_SECONDS = (0.005, 0.5)


def take_seat(settings: Settings, members: Sequence[int], card: Card) -> Seat:
    """The store may outlive a restart of the job, so every key that is read holds a token made for this meeting."""
    variables = settings.launcher_variables
    is_server = settings.placement.rank == 0 and variables.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    seconds = min(settings.start.fail_after, _LONGEST_CONNECT_SECONDS)
    store = _open_store(variables["MASTER_ADDR"], int(variables["MASTER_PORT"]), is_server, seconds)
    board = f"halay/meeting of {hashlib.sha256(str(list(members)).encode()).hexdigest()}"
    if settings.placement.rank == members[0]:
        return _chair(store, board, settings, members, card)

    seat_key, token = f"halay/{os.urandom(12).hex()}", None
    watch = StartWatch(settings, "init()")
    while not store.check([seat_key]):
        if store.check([board]) and (newest := store.get(board).decode()) != token:
            token = newest
            store.set(f"halay/{token}/{settings.placement.rank}", json.dumps([seat_key, card._asdict()]))
        if watch.is_due():
            watch.complain(f"rank {members[0]} and any that it waits for")
        watch.pause(*_PAUSE_SECONDS)
    seat = Seat.from_json(json.loads(store.get(seat_key)))
    store.delete_key(seat_key)
    return seat


def _chair(store: Any, board: str, settings: Settings, members: Sequence[int], card: Card) -> Seat:
    token = os.urandom(12).hex()
    store.set(board, token)
    keys = {rank: f"halay/{token}/{rank}" for rank in members[1:]}
    watch = StartWatch(settings, "init()")
    while not store.check(list(keys.values())):
        if watch.is_due() and (missing := [rank for rank, key in keys.items() if not store.check([key])]):
            watch.complain(list_ranks(sorted(missing)))
        watch.pause(*_PAUSE_SECONDS)
    posts = [json.loads(store.get(key)) for key in keys.values()]
    own, *seats = arrange([card._asdict(), *(theirs for _, theirs in posts)])
    for key, (seat_key, _), seat in zip(keys.values(), posts, seats, strict=True):
        store.set(seat_key, json.dumps(seat))
        store.delete_key(key)
    return Seat.from_json(own)


@functools.cache  # A server must stay up for as long as another rank may read from it.
def _open_store(host: str, port: int, is_server: bool, seconds: float) -> Any:
    try:
        from torch.distributed import TCPStore  # type: ignore[attr-defined, unused-ignore]
    except ImportError as error:
        raise ImportError("With RANK, WORLD_SIZE and MASTER_ADDR set, Halay needs PyTorch. Install it.") from error

    timeout = timedelta(seconds=seconds)
    return TCPStore(host, port, None, is_server, timeout, wait_for_workers=False, multi_tenant=True)
