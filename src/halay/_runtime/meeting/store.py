"""Seats through one of torch's stores.

A store may outlive a restart of the job, so every key that is read holds a token made for this meeting.
"""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from typing import Any

from halay._control.patience import StartWatch
from halay._control.seating import Card, Seat, arrange
from halay._errors import list_ranks

_PAUSE_SECONDS = (0.002, 0.5)


def take_seat(
    store: Any,
    rank: int,
    members: Sequence[int],
    card: Card,
    watch: StartWatch,
    check: Callable[[], object] = lambda: None,
) -> Seat:
    """What `check` raises ends the wait."""
    board = f"halay/meeting of {hashlib.sha256(str(list(members)).encode()).hexdigest()}"
    if rank == members[0]:
        return _chair(store, board, members, card, watch, check)

    seat_key, token = f"halay/{os.urandom(12).hex()}", None
    while not store.check([seat_key]):
        if store.check([board]) and (newest := store.get(board).decode()) != token:
            if store.check([seat_key]):  # It has just come, so that token is of the chair's next meeting.
                break
            token = newest
            store.set(f"halay/{token}/{rank}", json.dumps([seat_key, card._asdict()]))
        check()
        if watch.is_due():
            watch.complain(f"rank {members[0]} and any that it waits for")
        watch.pause(*_PAUSE_SECONDS)
    seat = Seat.from_json(json.loads(store.get(seat_key)))
    store.delete_key(seat_key)
    return seat


def _chair(
    store: Any, board: str, members: Sequence[int], card: Card, watch: StartWatch, check: Callable[[], object]
) -> Seat:
    token = os.urandom(12).hex()
    store.set(board, token)
    keys = {rank: f"halay/{token}/{rank}" for rank in members[1:]}
    while not store.check(list(keys.values())):
        check()
        if watch.is_due() and (missing := [rank for rank, key in keys.items() if not store.check([key])]):
            watch.complain(list_ranks(sorted(missing)))
        watch.pause(*_PAUSE_SECONDS)
    posts = [json.loads(store.get(key)) for key in keys.values()]
    own, *seats = arrange([card._asdict(), *(theirs for _, theirs in posts)])
    for key, (seat_key, _), seat in zip(keys.values(), posts, seats, strict=True):
        store.set(seat_key, json.dumps(seat))
        store.delete_key(key)
    return Seat.from_json(own)
